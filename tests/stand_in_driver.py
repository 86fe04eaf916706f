"""A stand-in for NVIDIA's driver library, cuBLAS and cuDNN, whose entry points are the Python functions here.

Device memory is the host's. It holds its caller to the driver's rules, and writes down what it is asked.
"""

import ctypes
import inspect
from ctypes import c_float, c_int, c_uint64, c_void_p
from pathlib import Path

import numpy as np

from tex.runtime.toolchain import find_compiler
from tex.topi.testing import conv2d_nchw_python

CONTEXT, MODULE = 0xC0, 0xD0
INVALID_CONTEXT, OUT_OF_MEMORY = 201, 2
# By their numbers in cuda.h: the limits of a block and a grid, shared memory, the warp, the processors, and sm_80.
ATTRIBUTES = {1: 1024, 2: 1024, 3: 1024, 4: 64, 5: 2**31 - 1, 6: 65535, 7: 65535, 8: 48 << 10, 10: 32, 16: 108}
ATTRIBUTES |= {75: 8, 76: 0, 97: 163 << 10}

log, contexts, memory, failures, descriptors, entries = [], [], {}, {}, {}, {}
on_launch = None  # given the address of the table of arguments


def at(address, kind=c_uint64):
    return kind.from_address(address)


def floats(address, *shape):
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(c_float)), shape)


def entry(function, needs_context=True):
    """A parameter whose default is 0 is 32 bits wide."""
    types = [c_int if x.default == 0 else c_uint64 for x in inspect.signature(function).parameters.values()]

    def called(*args):
        log.append((function.__name__, *args))
        if needs_context and contexts[-1:] != [CONTEXT]:
            return INVALID_CONTEXT
        return failures.pop(function.__name__, 0) or function(*args) or 0

    entries[function.__name__] = ctypes.CFUNCTYPE(c_int, *types)(called)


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


accepts("cuInit", needs_context=False)
accepts("cuCtxSynchronize cuModuleUnload cuEventRecord cuEventSynchronize cuEventDestroy cuStreamDestroy")
accepts("cuStreamSynchronize cublasSetStream_v2 cublasSetMathMode cudnnSetStream cudnnSetConvolutionMathType")
gives("cuDriverGetVersion", 13000, c_int, needs_context=False)
gives("cuDeviceGetCount", 1, c_int, needs_context=False)
gives("cuDeviceGet", 0, c_int, needs_context=False)
gives("cuDevicePrimaryCtxRetain", CONTEXT, needs_context=False)
gives("cuFuncGetAttribute", 0, c_int)
gives("cuEventElapsedTime", 6.0, c_float)
for name in "cuEventCreate cuStreamCreate cuModuleGetFunction cublasCreate_v2 cudnnCreate".split():  # noqa: SIM905
    gives(name, lambda: 0x1000 + len(log))
for kind in ("Tensor", "Filter", "Convolution"):
    gives(f"cudnnCreate{kind}Descriptor", lambda: len(log))
    accepts(f"cudnnDestroy{kind}Descriptor")


@anywhere
def cuDeviceGetName(name):
    ctypes.memmove(name, b"Stand-in\0", 9)


@anywhere
def cuDeviceGetAttribute(result, attribute=0):
    at(result, c_int).value = ATTRIBUTES[attribute]


@anywhere
def cuCtxPushCurrent(context):
    contexts.append(context)


@entry
def cuCtxPopCurrent(result):
    at(result).value = contexts.pop()


@entry
def cuMemAlloc(result, size):
    if size > 1 << 30:
        return OUT_OF_MEMORY
    block = np.zeros(size + 256, "uint8")
    at(result).value = address = block.ctypes.data + -block.ctypes.data % 256
    memory[address] = block


@entry
def cuMemFree(address):
    del memory[address]


@entry
def cuMemcpyHtoD(to, source, size):
    ctypes.memmove(to, source, size)


@entry
def cuMemcpyDtoH(to, source, size):
    ctypes.memmove(to, source, size)


@entry
def cuModuleLoadData(result, image):
    at(result).value = MODULE
    return 200 * (ctypes.string_at(image, 4) != b"\x7fELF")


@entry
def cuFuncSetAttribute(function, attribute=0, value=0):
    pass


@entry
def cuLaunchKernel(function, gx=0, gy=0, gz=0, bx=0, by=0, bz=0, shared=0, stream=None, table=None):
    if on_launch:
        on_launch(table)


@entry
def cublasGemmEx(
    handle, ta=0, tb=0, m=0, n=0, k=0, alpha=None, a=None, a_type=0, lda=0, b=None, b_type=0, ldb=0, beta=None, c=None
):
    """Matrices are by columns."""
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
    at(count, c_int).value, at(found + 4, c_int).value, at(found + 48, c_int).value = 2, 9, 1  # the first fails


@entry
def cudnnGetConvolutionForwardWorkspaceSize(handle, x, w, how, y, algorithm=0, size=None):
    at(size).value = 1000 * algorithm


@entry
def cudnnConvolutionForward(h, alpha, xd, x, wd, w, how, algorithm=0, scratch=None, size=None, b=None, yd=None, y=None):
    image, weights = floats(x, *descriptors[xd]), floats(w, *descriptors[wd])
    floats(y, *descriptors[yd])[...] = conv2d_nchw_python(image, weights, **descriptors[how])
    return not (algorithm == 1 and size == 1000 and scratch in memory)


def install(folder):
    """Build the library, and fill its table. Only cuBLAS and cuDNN are exported, or NVRTC would ask for more."""
    names = list(entries)
    exported = {x: 8 * n for n, x in enumerate(names) if x.startswith(("cublas", "cudnn"))}
    jumps = "".join(
        f'__asm__(".text; .globl {x}; .type {x}, @function; {x}: jmp *table+{n}(%rip)");' for x, n in exported.items()
    )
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
    path = Path(folder, "libcuda.so.1")
    path.write_bytes(find_compiler().shared_library(source, ["-Wl,-soname,libcuda.so.1"]).read_bytes())
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    for n, name in enumerate(names):
        library.fill(n, ctypes.cast(entries[name], c_void_p))
    return path
