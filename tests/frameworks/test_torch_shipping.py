"""Operators in other processes: exported files, the caches of torch.compile, and distributed training."""

import os
import re
import subprocess
import sys
import zipfile

import pytest

import tex
from tests.frameworks.test_torch import operands, product, scheduled
from tests.support import ROOT
from tests.support.running import refused
from tex import te, topi

pytestmark = pytest.mark.frameworks


def run(script, *args, **settings):
    command, settings = [sys.executable, "-c", script, *args], {name: str(x) for name, x in settings.items()}
    done = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


LOADING = """
import sys, tex.torch, torch
folder, close = sys.argv[1], torch.testing.assert_close
for name, rows in ("static", 3), ("dynamic", 9), ("dynamic", 1), ("strict", 7), ("scheduled", 6):
    net, x = torch.export.load(f"{folder}/{name}.pt2").module(), torch.randn(rows, 4)
    w = net.w.detach().requires_grad_()
    close(got := net(x), want := x @ w if name == "scheduled" else (x @ w * 0.5).softmax(1).square())
    close(torch.autograd.grad(got.sum(), net.w), torch.autograd.grad(want.sum(), w))
try:
    torch.export.load(f"{folder}/foreign.pt2").module()(torch.ones(3, 4))
except Exception as error:
    print(error, error.__cause__)
"""


def test_exported_models_run_and_train_in_another_process(torch, tmp_path):
    class Net(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.w, self.function = torch.nn.Parameter(torch.randn(4, 5)), function

        def forward(self, x):
            return self.function(x, self.w)

    def roots(x):
        return te.compute(x.shape, lambda *i: tex.tir.call_pure_extern("float32", "cbrtf", x(*i)))

    op = tex.torch.op(lambda x, w, scale=0.5: topi.nn.softmax(product(x, w) * scale))
    text, foreign = tex.torch.op("y[I, J] = x[I, J] * x[I, J]"), tex.torch.op(roots)
    varying = {"dynamic_shapes": [{0: torch.export.Dim("rows")}]}
    for name, function, options in [
        ("static", lambda x, w: text(op(x, w, 0.5)), {"strict": False}),
        ("dynamic", lambda x, w: text(op(x, w, 0.5)), {"strict": False, **varying}),
        ("strict", lambda x, w: text(op(x, w)), {"strict": True, **varying}),
        ("scheduled", tex.torch.op(*scheduled(*operands())), {"strict": False, **varying}),
        ("foreign", lambda x, _: foreign(x), {"strict": False}),
    ]:
        torch.export.save(
            exported := torch.export.export(Net(function), (torch.ones(3, 4),), **options), tmp_path / f"{name}.pt2"
        )
    torch.testing.assert_close(exported.module()(torch.full((3, 4), 8.0)), torch.full((3, 4), 2.0))
    with zipfile.ZipFile(tmp_path / "dynamic.pt2") as file:
        assert [x.endswith(".json") for x in file.namelist() if b"tex" in file.read(x)] == [True]
    assert "roots, with the call of cbrtf, runs only in the process that traced it" in run(LOADING, tmp_path)


COMPILING = """
import os, torch, tex.torch, torch._inductor.compile_fx
from torch._dynamo.utils import counters
for factor in 2, 2, 3:
    if child := os.fork():  # from a process that has seen no operator
        assert not os.waitpid(child, 0)[1]
        continue
    op = tex.torch.op(lambda x: x * x * factor)
    y = torch.compile(op, fullgraph=True, dynamic=True)(x := torch.ones(3, requires_grad=True))
    y.backward(torch.ones(3))
    assert (y[0], x.grad[0]) == (factor, 2 * factor)
    print(counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"] > 0, flush=True)
    os._exit(0)
"""


@pytest.mark.thorough
def test_the_disk_caches_of_torch_compile_serve_just_the_same_definition(tmp_path):
    settings = {"TORCHINDUCTOR_FX_GRAPH_CACHE": 1, "TORCHINDUCTOR_COMPILE_THREADS": 1}
    assert run(COMPILING, TORCHINDUCTOR_CACHE_DIR=tmp_path, **settings).split() == ["False", "True", "False"]


TRAINING = """
import os, sys, torch, tex, torch.distributed as dist
op, data = tex.torch.op(tex.topi.nn.dense), torch.arange(20.0).reshape(5, 4)
class Net(torch.nn.Linear):
    def forward(self, x):
        return op(x, self.weight)
rank = int(not (child := os.fork()))
dist.init_process_group("gloo", store=dist.FileStore(sys.argv[1], 2), rank=rank, world_size=2)
net = torch.nn.parallel.DistributedDataParallel(Net(4, 3, bias=False))
for step in 2, 3:
    net.zero_grad()
    net(data[step:] if rank else data[:step]).sum().backward()
    torch.testing.assert_close(net.module.weight.grad, data.sum(0).expand(3, 4) / 2)
dist.barrier()
os._exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_two_processes_train_together_and_fill_one_cache(tmp_path):
    run(TRAINING, tmp_path / "store", TEX_CACHE_DIR=tmp_path / "cache", GLOO_SOCKET_IFNAME="lo")
    assert list((tmp_path / "cache").rglob("*.so"))


PACKAGE = """
import torch, tex.torch
from tex import topi
layer = tex.torch.op(lambda x, w, by: topi.tanh(topi.nn.dense(x, w) * by), dynamic={"x": 0})
double = tex.torch.op(lambda x: x * 2)
"""

SHIPPED = """
import sys
from tex.runtime.toolchain import linking
linking.find_zig = lambda: None
tex.torch.load_kernels(sys.argv[1])
for rows, by in (5, 0.25), (64, 1.0), (5000, 2.0):
    x, w = torch.randn(rows, 64, requires_grad=True), torch.randn(48, 64).div(8).requires_grad_()
    got, want = layer(x, w, by), torch.tanh(x @ w.T * by)
    for head in torch.randn_like(got), torch.ones(()).expand_as(got):
        grads = (torch.autograd.grad(y, (x, w), head, retain_graph=True) for y in (got, want))
        torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)
    for y in got, layer(x.detach(), w.detach(), by):
        torch.testing.assert_close(y, want, rtol=1e-4, atol=1e-4)
assert double(torch.ones(3))[0] == 2
for missing in lambda: double(torch.ones(4)), lambda: tex.torch.op(lambda x: x * 3)(torch.ones(3)):
    try:
        missing()
    except tex.TexError as error:
        print(error.what)
"""


def test_kernels_that_are_built_ahead_train_with_no_compiler(torch, tmp_path):
    exec(PACKAGE, package := {})
    package["double"](torch.ones(7))
    with tex.torch.build_ahead(tmp_path / "kernels"):
        y = package["layer"](torch.ones(256, 64, requires_grad=True), torch.ones(48, 64, requires_grad=True), 0.5)
        y.sum().backward()
        package["double"](torch.ones(3))
    bare = {"PATH": "", "CC": "", "TEX_CC": "", "TEX_CACHE_DIR": tmp_path / "cache", "TEX_INSTRUCTION_SET": "sse"}
    printed = run(PACKAGE + SHIPPED, tmp_path / "kernels", **bare)
    assert re.findall(r"not built ahead for (.*), and no C compiler", printed) == ["float32[n]", "float32[3]"]


def test_a_folder_that_holds_no_kernels_is_refused(torch, tmp_path):
    for text in "", "{}", '{"format": 2}', '{"format": 1, "calls": [{}]}':
        (tmp_path / "calls.json").write_text(text)
        with refused("bad-file", "calls.json"):
            tex.torch.load_kernels(tmp_path)
    with pytest.raises(tex.TexError, match="nowhere"):
        tex.torch.load_kernels(tmp_path / "nowhere")
