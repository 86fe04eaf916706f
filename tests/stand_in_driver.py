"""A stand-in for NVIDIA's driver library, cuBLAS and cuDNN, whose entry points are the Python functions here.

Device memory is the host's, and no kernel runs. It holds its caller to the driver's rules, and writes down what it is
asked. Where the real driver would race or crash, an assertion fails, which shows on the standard error.
"""

import ctypes
import inspect
import itertools
import os
import re
import struct
import threading
import traceback
from ctypes import c_float, c_int, c_uint64, c_void_p
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from tex.runtime.toolchain import find_compiler
from tex.topi.testing import conv2d_nchw_python

CONTEXT, MODULE = 0xC0, 0xD0
INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_CONTEXT, NOT_SUPPORTED, UNKNOWN = 1, 2, 3, 201, 801, 999
STATIC_SHARED = 1024  # of every kernel
# By their numbers in cuda.h: the limits of a block and a grid, shared memory, the warp, the processors, and sm_80.
ATTRIBUTES = {1: 1024, 2: 1024, 3: 1024, 4: 64, 5: 2**31 - 1, 6: 65535, 7: 65535, 8: 48 << 10, 10: 32, 16: 108}
ATTRIBUTES |= {75: 8, 76: 0, 97: 163 << 10}
ATTRIBUTES |= {12: 65536}  # the registers of a block, which a GPUArray asks for
MESSAGES = {OUT_OF_MEMORY: b"out of memory", 700: b"an illegal memory access was encountered"}
STATUS_NAMES = {
    3: b"CUBLAS_STATUS_ALLOC_FAILED",
    15: b"CUBLAS_STATUS_NOT_SUPPORTED",
    3000: b"CUDNN_STATUS_NOT_SUPPORTED",
}


class Thread(threading.local):
    def __init__(self):
        self.contexts = []


thread, log, launches, memory, failures, descriptors, entries = Thread(), [], [], {}, {}, {}, {}
queued, destroyed = set(), set()  # streams. None but the default one is waited for by a copy or by its events
dynamic_shared = {}  # what each function has been allowed
workspace_sizes = {}  # of the cuDNN algorithms that work, best first
signatures = []  # of the next kernels, as formats of `struct`. Their arguments go to `launches`
started_by = None  # the process
handles = itertools.count(0x1000)


def at(address, kind=c_uint64):
    return kind.from_address(address)


def floats(address, *shape):
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(c_float)), shape)


def text(value):
    return ctypes.cast(value, c_void_p).value


def entry(function, needs_context=True, returns=c_int):
    """A parameter whose default is 0 is 32 bits wide."""
    types = [c_int if x.default == 0 else c_uint64 for x in inspect.signature(function).parameters.values()]

    def called(*args):
        log.append((function.__name__, *args))
        if started_by not in (None, os.getpid()) and function.__name__ != "cuGetErrorString":
            return NOT_INITIALIZED
        if needs_context and thread.contexts[-1:] != [CONTEXT]:
            return INVALID_CONTEXT
        try:
            return failures.pop(function.__name__, 0) or function(*args) or 0
        except Exception:  # ctypes would return any number
            traceback.print_exc()
            return UNKNOWN

    entries[function.__name__] = ctypes.CFUNCTYPE(returns, *types)(called)


def anywhere(function):
    entry(function, needs_context=False)


def gives(name, value, kind=c_uint64, needs_context=True):
    def function(result):
        at(result, kind).value = value() if callable(value) else value

    function.__name__ = name
    entry(function, needs_context)


def accepts(names, needs_context=True):
    for name in names.split():

        def function(first, second):
            pass

        function.__name__ = name
        entry(function, needs_context)


accepts("cuDevicePrimaryCtxRelease cuCtxDetach", needs_context=False)
accepts("cuEventSynchronize cuEventDestroy cublasSetMathMode cudnnSetStream cudnnSetConvolutionMathType")
gives("cuDriverGetVersion", 13000, c_int, needs_context=False)
gives("cuDeviceGetCount", 1, c_int, needs_context=False)
gives("cuDeviceGet", 0, c_int, needs_context=False)
gives("cuDevicePrimaryCtxRetain", CONTEXT, needs_context=False)
gives("cuCtxGetDevice", 0, c_int)
gives("cuEventElapsedTime", 6.0, c_float)
for name in "cuEventCreate cuStreamCreate cuModuleGetFunction cublasCreate_v2 cudnnCreate".split():  # noqa: SIM905
    gives(name, handles.__next__)
for kind in ("Tensor", "Filter", "Convolution"):
    gives(f"cudnnCreate{kind}Descriptor", handles.__next__)
    accepts(f"cudnnDestroy{kind}Descriptor")


@anywhere
def cuInit():
    global started_by
    started_by = os.getpid()


@anywhere
def cuGetErrorString(status=0, result=None):
    at(result).value = text(MESSAGES.get(status, b"unknown error"))


@anywhere
def cuDeviceGetName(name):
    ctypes.memmove(name, b"Stand-in\0", 9)


@anywhere
def cuDeviceGetAttribute(result, attribute=0):
    at(result, c_int).value = ATTRIBUTES[attribute]


@anywhere
def cuDeviceComputeCapability(major, minor):
    at(major, c_int).value, at(minor, c_int).value = ATTRIBUTES[75], ATTRIBUTES[76]


@anywhere
def cuCtxPushCurrent(context):
    thread.contexts.append(context)


@entry
def cuCtxPopCurrent(result):
    at(result).value = thread.contexts.pop()


@entry
def cuCtxSynchronize():
    queued.clear()


@entry
def cuStreamDestroy(stream):
    destroyed.add(stream)


@entry
def cuEventRecord(event, stream):
    assert stream not in destroyed
    assert queued <= {stream}, "the event does not follow the work"


@entry
def cuMemAlloc(result, size):
    if size > 1 << 30:
        return OUT_OF_MEMORY
    block = np.zeros(size + 256, "uint8")
    at(result).value = address = block.ctypes.data + -block.ctypes.data % 256
    memory[address] = block


@entry
def cuMemFree(address):
    assert not queued, "the driver need not wait before it frees"
    del memory[address]


@entry
def cuMemcpyHtoD(to, source, size):
    assert queued <= {0}, "the copy does not follow the work"
    queued.add(0)  # it returns once the source is staged
    ctypes.memmove(to, source, size)


@entry
def cuMemcpyDtoH(to, source, size):
    assert queued <= {0}, "the copy does not follow the work"
    queued.clear()
    ctypes.memmove(to, source, size)


@entry
def cuModuleLoadData(result, image):
    at(result).value = MODULE
    return 200 * (ctypes.string_at(image, 4) != b"\x7fELF")


@entry
def cuModuleLoadDataEx(result, image, count=0, options=None, values=None):
    for n in range(count):
        if at(options + 4 * n, c_int).value in (4, 6):  # the sizes of the logs
            at(values + 8 * n).value = 0
    return entries["cuModuleLoadData"](result, image)


@entry
def cuModuleUnload(module):
    assert not queued, "its kernels may be running"


@entry
def cuFuncGetAttribute(result, attribute=0):
    at(result, c_int).value = {1: STATIC_SHARED}[attribute]


@entry
def cuFuncSetAttribute(function, attribute=0, value=0):
    if attribute != 8 or STATIC_SHARED + value > ATTRIBUTES[97]:
        return INVALID_VALUE
    dynamic_shared[function] = value


@entry
def cuLaunchKernel(function, gx=0, gy=0, gz=0, bx=0, by=0, bz=0, shared=0, stream=None, table=None, extra=None):
    """The arguments come either as a table of their addresses, or packed as a C struct."""
    assert stream not in destroyed
    if (table and extra) or shared > dynamic_shared.get(function, ATTRIBUTES[8] - STATIC_SHARED):
        return INVALID_VALUE
    queued.add(stream)
    parameters = signatures.pop(0) if signatures else ""
    if parameters and table:
        addresses = struct.unpack(f"{len(parameters)}P", ctypes.string_at(table, 8 * len(parameters)))
        values = (ctypes.string_at(x, struct.calcsize(kind)) for x, kind in zip(addresses, parameters, strict=True))
        launches.append(struct.unpack("=" + parameters, b"".join(values)))
    elif parameters:
        is_buffer, buffer, is_size, size, end = struct.unpack("5P", ctypes.string_at(extra, 40))
        assert (is_buffer, is_size, end) == (1, 2, 0)
        launches.append(struct.unpack(parameters, ctypes.string_at(buffer, at(size).value)))


def cublasGetStatusName(status=0):
    return text(STATUS_NAMES[status])


def cudnnGetErrorString(status=0):
    return text(STATUS_NAMES[status])


entry(cublasGetStatusName, needs_context=False, returns=c_uint64)
entry(cudnnGetErrorString, needs_context=False, returns=c_uint64)


@entry
def cublasSetStream_v2(handle, stream):
    descriptors[handle] = stream


@entry
def cublasGemmEx(
    handle, ta=0, tb=0, m=0, n=0, k=0, alpha=None, a=None, a_type=0, lda=0, b=None, b_type=0, ldb=0, beta=None, c=None,
    c_type=0, ldc=0, arithmetic=0, algorithm=0,
):  # fmt: skip
    """Matrices are by columns."""
    assert (a_type, b_type, c_type, ldc, arithmetic, algorithm, at(beta, c_float).value) == (0, 0, 0, m, 68, -1, 0)
    queued.add(descriptors[handle])
    x, y = floats(a, m if ta else k, lda).T, floats(b, k if tb else n, ldb).T
    floats(c, n, m).T[...] = at(alpha, c_float).value * (x.T if ta else x) @ (y.T if tb else y)


@entry
def cudnnSetTensor4dDescriptor(descriptor, layout=0, dtype=0, n=0, c=0, h=0, w=0):
    descriptors[descriptor] = n, c, h, w


@entry
def cudnnSetFilter4dDescriptor(descriptor, dtype=0, layout=0, k=0, c=0, h=0, w=0):
    descriptors[descriptor] = k, c, h, w


@entry
def cudnnSetConvolution2dDescriptor(descriptor, top=0, left=0, down=0, across=0):
    descriptors[descriptor] = {"stride": (down, across), "padding": (top, left)}


@entry
def cudnnSetConvolutionGroupCount(descriptor, groups=0):
    descriptors[descriptor]["groups"] = groups


@entry
def cudnnGetConvolutionForwardAlgorithm_v7(handle, x, w, how, y, wanted=0, count=None, found=None):
    results = [(7, 3000), *((algorithm, 0) for algorithm in workspace_sizes)]  # the first fails
    at(count, c_int).value = len(results)
    for n, result in enumerate(results):
        at(found + 48 * n, c_int * 2)[:] = result


@entry
def cudnnGetConvolutionForwardWorkspaceSize(handle, x, w, how, y, algorithm=0, size=None):
    if workspace_sizes.get(algorithm) is None:  # it was listed for another type of math
        return 3000
    at(size).value = workspace_sizes[algorithm]


@entry
def cudnnConvolutionForward(h, alpha, xd, x, wd, w, how, algorithm=0, scratch=None, size=None, b=None, yd=None, y=None):
    image, weights = floats(x, *descriptors[xd]), floats(w, *descriptors[wd])
    floats(y, *descriptors[yd])[...] = conv2d_nchw_python(image, weights, **descriptors[how])
    return not (size == workspace_sizes[algorithm] and scratch in memory)


def install(folder, for_pycuda):
    """cuda-bindings asks the driver for each entry point, and PyCUDA is linked to them.

    Those are exported by a second library: if NVRTC found them in the driver's, it would ask for more.
    """
    load(Path(folder, "libcuda.so.1"), [x for x in entries if x.startswith(("cublas", "cudnn"))])
    if for_pycuda:
        (extension,) = Path(find_spec("pycuda").origin).parent.glob("_driver*.so")
        linked = set(re.findall(rb"(?<=\0)cu[A-Z]\w+(?=\0)", extension.read_bytes()))
        load(Path(folder, "liblinked.so"), sorted(x.decode() for x in linked))


def load(path, exported):
    """Build a library, and fill its table. What it exports without an entry answers that it is not supported."""
    names = list(entries)

    def body(symbol):
        name = symbol if symbol in entries else re.sub(r"_v\d$", "", symbol)
        return f"jmp *table+{8 * names.index(name)}(%rip)" if name in entries else f"mov ${NOT_SUPPORTED}, %eax; ret"

    jumps = "".join(f'__asm__(".text; .globl {x}; .type {x}, @function; {x}: {body(x)}");' for x in exported)
    source = f"""
        #include <string.h>
        __attribute__((used, visibility("hidden"))) void *table[{len(names)}];
        static const char *names[] = {{{", ".join(f'"{x}"' for x in names)}}};
        {jumps}
        void fill(int n, void *function) {{ table[n] = function; }}
        int cuGetProcAddress_v2(const char *name, void **result, int version, unsigned long long flags, int *status) {{
          *result = 0;
          for (int n = 0; n < {len(names)}; ++n) if (!strcmp(name, names[n])) *result = table[n];
          if (status) *status = !*result;
          return 0;
        }}"""
    path.write_bytes(find_compiler().shared_library(source, [f"-Wl,-soname,{path.name}"]).read_bytes())
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    for n, name in enumerate(names):
        library.fill(n, ctypes.cast(entries[name], c_void_p))
