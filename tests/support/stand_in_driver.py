"""A stand-in for NVIDIA's driver library, cuBLAS and cuDNN, whose entry points are the Python functions here.

Device memory is the host's. It holds its caller to the driver's rules, those of stream capture too, and writes down
what it is asked. Where the real driver would race or crash, an assertion fails, which shows on the standard error.
Only the kernels that are given to `emulate` run, and as late as a GPU might run them.

On x86 Linux it plays several cards, and the drivers of CUDA 12.4 and 13, and real PyCUDA runs against it too. With it,
tests/runtime/cuda checks:

- that the primary context is current for each call on each thread, and that a forked child is refused;
- the sizes, argument bytes, tensor maps, dynamic shared memory and stream of a launch;
- that no free waits, and that no block of memory serves two streams at once;
- that copies, frees, unloads and a timer's events follow the queued work, and that no freed stream is used;
- that errors are named, and that memory, modules and events are released;
- that a capture meets no call that cuda.h forbids there, and that a replay finds its memory and computes rightly;
- that machine code suits the GPU and the driver;
- the float32 calls to cuBLAS and cuDNN, whose results NumPy computes, and the choice of cuDNN's algorithm.

It is one device, and runs kernels only through the emulator. So it does not test machine code, real timings or
concurrency, the real cuBLAS and cuDNN or their other dtypes, or a context that a faulting kernel has spoiled. Its
PyTorch is a mock. Nor does it test several GPUs, where the driver is asked which one has the memory of an array that
has only `__cuda_array_interface__`.
"""

import ctypes
import gc
import inspect
import itertools
import os
import platform
import re
import struct
import subprocess
import sys
import tempfile
import threading
import traceback
import types
from collections import namedtuple
from contextlib import contextmanager
from ctypes import c_float, c_int, c_uint64, c_void_p
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT
from tex.dtype import as_dtype
from tex.runtime.backends.cuda.emulator.device import Emulator
from tex.runtime.toolchain.linking import find_compiler
from tex.topi.testing import conv2d_nchw_python

CONTEXT = 0xC0
INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_CONTEXT, NOT_SUPPORTED, UNKNOWN = 1, 2, 3, 201, 801, 999
INVALID_IMAGE, NO_BINARY_FOR_GPU = 200, 209
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_ISOLATION, CAPTURE_IMPLICIT = 900, 901, 905, 906
RELAXED = 2  # a thread's mode of capture
# A capture forbids the first kind always, and the second to a thread that is not relaxed.
WAITS = {"cuCtxSynchronize", "cuEventSynchronize"}
UNSAFE = {"cuMemAlloc", "cuMemFree", "cuMemHostAlloc", "cuMemFreeHost", "cuMemcpyHtoD", "cuMemcpyDtoH"}
UNSAFE |= {"cuStreamSynchronize", "cuModuleLoadData", "cuModuleUnload", "cublasCreate_v2", "cudnnCreate"}
TOTAL_BYTES = 1 << 30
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
        self.contexts, self.mode = [], 0


thread, log, launches, memory, failures, descriptors, entries = Thread(), [], [], {}, {}, {}, {}
queued, destroyed = set(), set()  # streams. None but the default one is waited for by a copy or by its events
dynamic_shared = {}  # what each function has been allowed
workspace_sizes = {}  # of the cuDNN algorithms that work, best first
signatures = []  # of the next kernels, as formats of `struct`. Their arguments go to `launches`
pinned, modules, functions, emulated, events, user_objects = {}, set(), {}, {}, {}, {}
tensor_maps = []  # what each was made from
blocking = set()  # the streams that wait for the default one. Those of PyTorch do not
other_contexts = {}  # by address
captures = {}  # by stream, its graph
work = []  # the kernels that have not run yet
version = 13000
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
        if captures and (function.__name__ in WAITS or (function.__name__ in UNSAFE and thread.mode != RELAXED)):
            return spoil(CAPTURE_UNSUPPORTED)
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
gives("cuDriverGetVersion", lambda: version, c_int, needs_context=False)
gives("cuDeviceGetCount", 1, c_int, needs_context=False)
gives("cuDeviceGet", 0, c_int, needs_context=False)
gives("cuDevicePrimaryCtxRetain", CONTEXT, needs_context=False)
gives("cuCtxGetDevice", 0, c_int)
gives("cuCtxGetCurrent", lambda: thread.contexts[-1] if thread.contexts else 0, needs_context=False)
gives("cuDeviceTotalMem", TOTAL_BYTES, needs_context=False)
gives("cuEventElapsedTime", 6.0, c_float)
for name in ("cublasCreate_v2", "cudnnCreate"):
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


def advance():
    """The GPU catches up, though nobody has waited for it."""
    while work:
        work.pop(0)()


@entry
def cuCtxSynchronize():
    advance()
    queued.clear()


@entry
def cuStreamSynchronize(stream):
    assert stream not in destroyed
    advance()
    queued.discard(stream)


@entry
def cuStreamCreate(result, flags=0):
    at(result).value = stream = next(handles)
    blocking.update(() if flags & 1 else [stream])


@entry
def cuStreamDestroy(stream):
    destroyed.add(stream)


@entry
def cuEventCreate(result, flags=0):
    at(result).value = event = next(handles)
    events[event] = types.SimpleNamespace(is_timed=not flags & 2)


@entry
def cuEventRecord(event, stream):
    assert stream not in destroyed
    assert queued <= {stream} or not events[event].is_timed, "the event does not follow the work"
    events[event].stream, events[event].graph = stream, captures.get(stream)


@entry
def cuStreamWaitEvent(stream, event):
    """Waiting for a captured event joins the capture. Waiting for the stream that waits is then enough."""
    leader, graph = events[event].stream, events[event].graph
    if captures.get(stream, graph) is not graph:
        return spoil(CAPTURE_ISOLATION)
    if graph:
        captures[stream] = graph
    if leader in (busy := graph.open_ends if graph else queued):
        busy.remove(leader)
        busy.add(stream)


def new_block(result, size, blocks):
    if size + sum(x.size for x in blocks.values()) > TOTAL_BYTES:
        return OUT_OF_MEMORY
    block = np.zeros(size + 256, "uint8")
    at(result).value = address = block.ctypes.data + -block.ctypes.data % 256
    blocks[address] = block


@entry
def cuMemAlloc(result, size):
    return new_block(result, size, memory)


@entry
def cuMemFree(address):
    assert not queued, "the driver need not wait before it frees"
    del memory[address]


@anywhere
def cuPointerGetAttribute(result, attribute=0, address=None):
    assert attribute == 1
    at(result).value = other_contexts.get(address, CONTEXT)


@entry
def cuMemHostAlloc(result, size, flags=0):
    assert flags & 2, "it is not mapped"
    new_block(result, size, pinned)
    pinned[at(result).value].fill(0xAB)


@entry
def cuMemFreeHost(address):
    assert not queued, "a kernel may be writing it"
    del pinned[address]


@entry
def cuMemcpyHtoD(to, source, size):
    assert queued <= {0}, "the copy does not follow the work"
    advance()
    queued.add(0)  # it returns once the source is staged
    ctypes.memmove(to, source, size)


@entry
def cuMemcpyDtoH(to, source, size):
    assert queued <= {0}, "the copy does not follow the work"
    advance()
    queued.clear()
    ctypes.memmove(to, source, size)


@entry
def cuModuleLoadData(result, image):
    """A cubin runs within one major architecture. That of CUDA 13 has version 8 of its header, which 12.4 lacks."""
    if (header := ctypes.string_at(image, 52))[:4] != b"\x7fELF" or (header[8] == 8 and version < 12080):
        return INVALID_IMAGE
    major, minor = divmod(header[49 if header[8] == 8 else 48], 10)
    if major != ATTRIBUTES[75] or minor > ATTRIBUTES[76]:
        return NO_BINARY_FOR_GPU
    at(result).value = module = next(handles)
    modules.add(module)


@entry
def cuModuleGetFunction(result, module, name):
    at(result).value = function = next(handles)
    functions[function] = module, ctypes.string_at(name).decode()


@entry
def cuModuleUnload(module):
    assert not queued, "its kernels may be running"
    modules.remove(module)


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
    assert stream not in destroyed
    if extra or shared > dynamic_shared.get(function, ATTRIBUTES[8] - STATIC_SHARED):
        return INVALID_VALUE
    if parameters := signatures.pop(0) if signatures else "":
        launches.append(arguments(parameters, table))
    module, name = functions[function]
    program, kernel = emulated.get(name, (None, None))
    formats = "".join(FORMATS.get(x) or FORMATS[as_dtype(x).itemsize] for x in kernel.params) if kernel else ""
    values = arguments(formats, table) if formats else ()
    graph = captures.get(stream)

    def run():
        assert module in modules, "its module was unloaded"
        if kernel:
            blocks = [*memory.values(), *pinned.values(), *(graph.live.values() if graph else ())]
            for address in (x for x, kind in zip(values, kernel.params, strict=True) if kind == "pointer"):
                assert any(0 <= address - x.ctypes.data < x.size for x in blocks), "its memory was freed"
            args = [
                decoded(x) if kind == "M" else struct.pack(kind, x) for kind, x in zip(formats, values, strict=True)
            ]
            program.launch(kernel, (gx, gy, gz), (bx, by, bz), shared, args)

    return enqueue(stream, run)


FORMATS = {1: "B", 2: "H", 4: "I", 8: "Q", "pointer": "Q", "tensor_map": "M"}


def decoded(tensor_map):
    """Make the emulator's map of one that cuTensorMapEncodeTiled wrote."""
    dtype, address, shape, strides, box, *_ = tensor_maps[int(tensor_map)]
    size = max(2 * dtype, 1)
    columns = ([*x, 0, 0, 0, 0][:5] for x in (shape, [size, *strides], box))
    return struct.pack("=Q2i5q5q5i12x", address, size, len(shape), *itertools.chain(*columns))


def arguments(formats, table):
    """The format `M` stands for the 128 bytes of a tensor map."""
    formats = ["128s" if x == "M" else x for x in formats]
    addresses = struct.unpack(f"{len(formats)}P", ctypes.string_at(table, 8 * len(formats)))
    values = (ctypes.string_at(x, struct.calcsize(kind)) for x, kind in zip(addresses, formats, strict=True))
    return struct.unpack("=" + "".join(formats), b"".join(values))


@entry
def cuTensorMapEncodeTiled(
    result, dtype=0, rank=0, address=None, shape=None, strides=None, box=None, steps=None, interleave=0, swizzle=0,
    promotion=0, fill=0,
):  # fmt: skip
    """The rules are those of cuda.h. The map that it writes is its place in `tensor_maps`, as text."""
    shape, strides = (at(x, c_uint64 * n)[:] for x, n in ((shape, rank), (strides, rank - 1)))
    box, steps = (at(x, c_int * rank)[:] for x in (box, steps))
    row = box[0] * {0: 1, 1: 2, 2: 4, 4: 8}[dtype]
    is_aligned = result % 64 == 0 and not any(x % 16 for x in (address, row, *strides))
    if not (is_aligned and min(*shape, *box) > 0 and max(box) <= 256 and row <= {1: 32, 2: 64, 3: 128}[swizzle]):
        return INVALID_VALUE
    ctypes.memmove(result, b"%128d" % len(tensor_maps), 128)
    tensor_maps.append((dtype, address, shape, strides, box, steps, interleave, swizzle, promotion, fill))


def emulate(module):
    """From now on its kernels, known by their names, do compute."""
    for code in module.imported_modules:
        program = Emulator().load(code.get_source(), code.kernels)
        emulated.update({kernel.name: (program, kernel) for kernel in code.kernels})
    return module


# ---- Graphs ----


class Graph:
    """It is its own executable."""

    def __init__(self):
        self.handle, self.is_valid, self.nodes, self.user_objects = next(handles), True, [], []
        self.open_ends = set()  # the streams whose last node no other follows
        self.memory, self.live = {}, {}  # of its allocation nodes; the second only between those and their frees

    def replay(self, stream=0x99):
        work.extend(self.nodes)
        queued.add(stream)

    def destroy(self):
        advance()
        for handle in self.user_objects:
            pointer, destructor = user_objects.pop(handle)
            ctypes.CFUNCTYPE(None, c_void_p)(destructor)(pointer)


graphs, executables = {}, {}  # those that tex has captured itself, by their handles


@entry
def cuStreamBeginCapture(stream, mode=0):
    assert stream not in {0, *blocking, *destroyed, *captures}
    captures[stream] = Graph()


@entry
def cuStreamEndCapture(stream, result):
    if not (graph := captures.pop(stream)).is_valid:
        graph.destroy()
        return CAPTURE_INVALIDATED
    graphs[graph.handle], at(result).value = graph, graph.handle


@entry
def cuGraphInstantiateWithFlags(result, handle, flags):
    at(result).value = own = next(handles)
    executables[own] = graphs[handle]


@entry
def cuGraphLaunch(handle, stream):
    assert stream not in destroyed
    executables[handle].replay(stream)


@entry
def cuGraphDestroy(handle):
    if (graph := graphs.pop(handle)) not in executables.values():
        graph.destroy()


@entry
def cuGraphExecDestroy(handle):
    executables.pop(handle).destroy()


@entry
def cuMemcpyDtoDAsync(to, source, size, stream):
    def copy():
        for address in (to, source):
            assert any(0 <= address - x.ctypes.data <= x.size - size for x in memory.values()), "it is outside a block"
        ctypes.memmove(to, source, size)

    return enqueue(stream, copy)


@contextmanager
def capture(stream):
    """From cuStreamBeginCapture, in its global mode as PyTorch calls it, to cuStreamEndCapture."""
    captures[stream] = graph = Graph()
    try:
        yield graph
    finally:
        captures.clear()
    assert graph.is_valid, "the capture was invalidated"
    assert graph.open_ends <= {stream}, "a stream has not joined the capture again"


def spoil(status):
    for graph in captures.values():
        graph.is_valid = False
    return status


def enqueue(stream, node):
    if graph := captures.get(stream):
        graph.nodes.append(node)
        graph.open_ends.add(stream)
        return 0 if graph.is_valid else CAPTURE_INVALIDATED
    if stream == 0 and blocking & captures.keys():
        return spoil(CAPTURE_IMPLICIT)
    work.append(node)
    queued.add(stream)


@anywhere
def cuThreadExchangeStreamCaptureMode(mode):
    thread.mode, at(mode, c_int).value = at(mode, c_int).value, thread.mode


@entry
def cuStreamIsCapturing(stream, status):
    return entries["cuStreamGetCaptureInfo"](stream, status, 0, 0)


@entry
def cuStreamGetCaptureInfo(stream, status, number, handle):
    assert stream not in destroyed
    if stream == 0 and blocking & captures.keys():
        return CAPTURE_IMPLICIT
    at(status, c_int).value = (1 if graph.is_valid else 2) if (graph := captures.get(stream)) else 0
    for result in (x for x in (number, handle) if x and graph):
        at(result).value = graph.handle


@entry
def cuMemAllocAsync(result, size, stream):
    """Each replay gets the same address, and whatever happens to be there."""
    graph = captures[stream]
    new_block(result, size, graph.memory)
    block = graph.memory[address := at(result).value]
    return enqueue(stream, lambda: graph.live.setdefault(address, block).fill(0xAB))


@entry
def cuMemFreeAsync(address, stream):
    if address not in (graph := captures[stream]).memory:
        return INVALID_VALUE
    return enqueue(stream, lambda: graph.live.pop(address))


@entry
def cuUserObjectCreate(result, pointer, destructor, references=0, flags=0):
    assert (references, flags) == (1, 1)
    at(result).value = handle = next(handles)
    user_objects[handle] = pointer, destructor


@entry
def cuGraphRetainUserObject(handle, user_object, references=0, flags=0):
    assert (references, flags) == (1, 1), "the caller would keep a reference"
    (graph,) = {x for x in captures.values() if x.handle == handle}
    graph.user_objects.append(user_object)


# ---- cuBLAS and cuDNN ----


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
    x, y = floats(a, m if ta else k, lda).T, floats(b, k if tb else n, ldb).T
    result, factor = floats(c, n, m).T, at(alpha, c_float).value
    return enqueue(descriptors[handle], lambda: np.copyto(result, factor * (x.T if ta else x) @ (y.T if tb else y)))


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
    blocks = memory, *(graph.memory for graph in captures.values())
    return not (size == workspace_sizes[algorithm] and any(scratch in x for x in blocks))


# ---- Putting it in place ----

needs_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the stand-in is for x86 Linux"
)


def run_alone(module, *args, python=sys.executable, **settings):
    """A process has one driver for good, so a file of scenes runs as a script."""
    command = [python, "-m", module, *args]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr


def play(scenes, for_pycuda=False):
    """Each is given this module."""
    with tempfile.TemporaryDirectory() as folder:
        install(folder, for_pycuda)
        os.environ.update(TEX_CUDA="gpu", TEX_CUBLAS="libcuda.so.1", TEX_CUDNN="libcuda.so.1")
        for scene in scenes:
            scene(sys.modules[__name__])
            gc.collect()
            del log[:], launches[:]


def do_nothing_in_calls():
    """Before `install`, replace what a call asks of the driver by C that does no work, to time tex's share."""
    source = f"""
        int cuCtxGetCurrent(long *context) {{ *context = {CONTEXT}; return 0; }}
        int cuStreamIsCapturing(void *stream, int *status) {{ return *status = 0; }}
        int cuLaunchKernel(void) {{ return 0; }}"""
    library = ctypes.CDLL(str(find_compiler().shared_library(source, ["-O2"])))
    entries.update({name: library[name] for name in ("cuCtxGetCurrent", "cuStreamIsCapturing", "cuLaunchKernel")})


def calls(name):
    return [args for called, *args in log if called == name]


class Torch:
    """What tex uses of PyTorch, with its rules for `__dlpack__`. Making one puts it in place of the real one."""

    def __init__(self, stream):
        self.cuda, self._C, self.cuda_stream, self.current_device, self.named_streams = self, self, stream, 0, []
        self.Tensor = type("Tensor", (Tensor,), {"__module__": "torch", "torch": self})
        sys.modules.update({"torch": self, "torch.cuda": self})

    def is_initialized(self):
        return True

    def _cuda_getCurrentRawStream(self, index):
        return self.cuda_stream

    @contextmanager
    def device(self, index):
        outer, self.current_device = self.current_device, index
        yield
        self.current_device = outer

    def tensor(self, array):
        return self.Tensor(array)


class Tensor:
    """A tensor on the first GPU, which has the memory of an array of tex's."""

    is_cuda, is_cpu, requires_grad, device = True, False, False, namedtuple("device", "type index")("cuda", 0)

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, f"torch.{array.dtype}"

    def data_ptr(self):
        return self.array._view.address

    def get_device(self):
        return 0

    def is_contiguous(self):
        return self.array._is_contiguous

    def is_neg(self):
        return False

    def resolve_neg(self):
        return self

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=-1, **options):
        self.torch.named_streams.append(stream)
        if self.torch.current_device != 0 or stream == 2:
            raise BufferError("PyTorch refuses another device than the current one, and the per-thread stream")
        assert not captures or stream in (-1, self.torch.cuda_stream), "a capture cannot wait for work outside it"
        return self.array.__dlpack__(stream=-1, **options)


def install(folder, for_pycuda):
    """tex asks the driver for each entry point, and PyCUDA is linked to them.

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
          if (version > {version}) return {INVALID_VALUE};
          for (int n = 0; n < {len(names)}; ++n) if (!strcmp(name, names[n])) *result = table[n];
          if (status) *status = !*result;
          return 0;
        }}"""
    flags = [f"-Wl,-soname,{path.name}", *["-DcuGetProcAddress_v2=cuGetProcAddress"] * (version < 12000)]
    path.write_bytes(find_compiler().shared_library(source, flags).read_bytes())
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    for n, name in enumerate(names):
        library.fill(n, ctypes.cast(entries[name], c_void_p))
