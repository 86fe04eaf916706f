"""`tex.torch`: every kind of definition as an operator of PyTorch."""

import copy
import dataclasses
import gc
import pickle
import re
import subprocess
import sys

import pytest

import tex
from tests.support import ROOT
from tests.support.contractions import on
from tests.support.running import refused
from tex import te, topi, tune
from tex.graph.compile import compile_graph
from tex.te.autodiff.rules import with_gradient

pytestmark = pytest.mark.frameworks
PRODUCT = "out[I, J] +=! a[I, K] * b[K, J]"


@pytest.fixture
def built(monkeypatch):
    """The graphs that have been compiled for the operators."""
    made = []
    monkeypatch.setattr(
        "tex.frontend.operators.graphs.compile_graph", lambda *x: made.append(compile_graph(*x)) or made[-1]
    )
    return made


def product(a, b):
    k = te.reduce_axis((0, a.shape[1]), "k")
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), "out")


def scheduled(a, b):
    s = te.create_schedule((out := product(a, b)).op)
    s[out].split(out.op.axis[0], 2)
    return s, [out, a, b]


def operands(rows=None):
    return [te.placeholder((rows or te.var("n"), 4), name="a"), te.placeholder((4, 5), name="b")]


def agree(torch, ours, theirs, *tensors):
    """In their results and their gradients."""
    got, want = ours(*tensors), theirs(*tensors)
    torch.testing.assert_close(got, want)
    if wanted := [x for x in tensors if x.requires_grad]:
        head = torch.randn_like(want)
        torch.testing.assert_close(*(torch.autograd.grad(y, wanted, head) for y in (got, want)))


def matrices(torch, rows=3):
    return torch.randn(rows, 4, requires_grad=True), torch.randn(4, 5, requires_grad=True)


DEFINITIONS = {
    "function": lambda: (product,),
    "text": lambda: (PRODUCT,),
    "program": lambda: (tex.einstein(PRODUCT, {"a": "float32[3, 4]", "b": "float32[4, 5]"}),),
    "wrapper": lambda: (f'- einstein_v2("{PRODUCT}", {{"a": "float32[3, 4]", "b": "float32[4, 5]"}})',),
    "jit": lambda: (tex.jit(inputs := operands(), product(*inputs)),),
    "schedule": lambda: scheduled(*operands()),
    "pair": lambda: (scheduled(*operands(3)),),
    "scheduling function": lambda: (scheduled,),
    "function of nothing": lambda: (lambda: scheduled(*operands()),),
}


@pytest.mark.parametrize("kind", DEFINITIONS)
def test_every_definition_runs_trains_and_pickles(torch, kind):
    op = tex.torch.op(*DEFINITIONS[kind]())
    agree(torch, op, torch.matmul, *matrices(torch))
    agree(torch, pickle.loads(pickle.dumps(op)), torch.matmul, *(x.detach() for x in matrices(torch)))


def test_it_builds_once_for_each_signature_and_only_the_gradients_that_are_needed(torch, built):
    op, (a, b) = tex.torch.op(product), matrices(torch)
    for _ in range(2):
        op(a, b.detach()).sum().backward()
    assert [[x.name for x in f.outputs] for f in built] == [["out"], ["a.grad"]]


def test_symbolic_sizes_and_scalars_take_one_build(torch, built):
    n, scale = te.var("n"), te.var("scale", "float32")
    X = te.placeholder((2 * n + 1,), name="X")
    op = tex.torch.op(tex.jit([scale, X], te.compute((n,), lambda i: X[2 * i + 1] * scale)))
    for size, factor in (5, 2.0), (9, -0.5), (1, 3):
        x = torch.randn(size, requires_grad=True)
        agree(torch, lambda x, f=factor: op(f, x), lambda x, f=factor: x[1::2] * f, x)
    assert len(built) == 1


def test_constants_lists_and_names(torch):
    op, x = tex.torch.op(lambda parts, axis=0, *, shift: topi.concatenate(parts, axis) + shift), torch.randn(2, 2)
    torch.testing.assert_close(op([x, x], shift=x[0]), torch.cat([x, x]) + x[0])
    torch.testing.assert_close(op((x, x), 1, shift=2), torch.cat([x, x], 1) + 2)
    kinds = tex.torch.op(lambda x, value: topi.full(x.shape, type(value).__name__, value))
    assert [kinds(x, value).dtype for value in (1, 1.0, True)] == [torch.int32, torch.float32, torch.bool]
    text = tex.torch.op("out[I] = input1[I] - input0[I] * 2")
    assert text(x[0], x[1]).equal(x[1] - x[0] * 2)
    assert text(input1=x[0], input0=x[1]).equal(x[0] - x[1] * 2)
    assert tex.torch.op("out[I] = like.val(0) * a[I]")(x[0], torch.ones(4)).equal(4 * x[0])


def test_contiguous_tensors_are_not_copied(torch):
    seen = []
    tex.register_func("test_torch.look", lambda *xs: seen.extend(x.__array__().ctypes.data for x in xs), override=True)
    op = tex.torch.op(lambda x: te.extern(x.shape, [x], lambda a, b: tex.tir.call_packed("test_torch.look", *a, *b)))
    y = op(x := torch.randn(4, 3)[1:])
    assert seen == [x.data_ptr(), y.data_ptr()]


def test_views_empty_tensors_and_scalars(torch):
    a, b = torch.randn(4, 3, requires_grad=True).T, torch.randn(4, 1, requires_grad=True).expand(4, 5)
    for op in map(tex.torch.op, (product, PRODUCT, tex.jit(inputs := operands(), product(*inputs)))):
        agree(torch, op, torch.matmul, a, b)
        agree(torch, op, torch.matmul, a[:0], b)
    agree(torch, tex.torch.op(product), torch.matmul, a[:, :0], b[:0])
    s = torch.randn((), requires_grad=True)
    agree(torch, tex.torch.op(lambda x: x * x), torch.square, s)
    agree(torch, tex.torch.op("out[] = s[] * s[]"), lambda x: (x * x)[None], s)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int64", "bool"])
def test_an_input_may_be_returned_in_any_dtype(torch, dtype):
    x = torch.tensor([0, 1, 2]).to(getattr(torch, dtype))
    for y in tex.torch.op(lambda x: (x, x))(x):
        assert y.equal(x)
        assert y.data_ptr() != x.data_ptr()


def looked_up(table, picks):
    rows = topi.take(table, picks, 0)
    return rows * rows, topi.argmax(rows, 1), topi.sum(table, 0)


def test_several_outputs_and_integers(torch):
    op, picks = tex.torch.op(looked_up), torch.tensor([2, 0, 2])
    table = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    squares, best, _ = op(table, picks)
    assert (best.tolist(), best.requires_grad) == (table[picks].argmax(1).tolist(), False)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), table) for y in (squares, table[picks] ** 2)))
    torch.library.opcheck(*op.as_call(table, picks))
    assert torch.autograd.gradgradcheck(lambda table: op(table, picks)[0], [table])


def test_an_operator_without_a_gradient_runs_forward_and_a_rule_gives_it_one(torch):
    op, x = tex.torch.op("x[at[I]] =. x[I] * 2"), torch.randn(3, requires_grad=True)
    y = op(x, torch.tensor([2, 0, 1]))
    torch.testing.assert_close(y, x[[1, 2, 0]] * 2)
    with refused("no-gradient", "x has no gradient"):
        y.sum().backward()
    rounded = tex.torch.op(lambda x: with_gradient("rounded", [x], [topi.round(x)], lambda outs, grads: grads))
    agree(torch, rounded, lambda x: x + (x.round() - x).detach(), x)


def test_a_custom_brings_its_bprop(torch):
    custom = tex.Custom(lambda x: topi.round(x), func_type="te", bprop=lambda x, out, dout: (dout * 3,))
    agree(
        torch, tex.torch.op(custom), lambda x: 3 * x + (x.round() - 3 * x).detach(), torch.randn(5, requires_grad=True)
    )


def test_inductor_compiles_it_into_one_graph(torch):
    op, scaled = tex.torch.op(product), tex.torch.op(lambda x, by: x * by)
    compiled = torch.compile(lambda a, b: scaled(scaled(op(a, b), 2), by=1.5), fullgraph=True)
    agree(torch, compiled, lambda a, b: a @ b * 3, *matrices(torch))


def halved(a, b):
    """A shape that is a formula."""
    out = product(a, b)
    return te.compute(((out.shape[0] + 1) // 2, 5), lambda i, j: out[2 * i, j])


@pytest.mark.parametrize(
    ("definition", "theirs", "graphs"),
    [
        (lambda: PRODUCT, lambda a, b: a @ b, 1),
        (lambda: halved, lambda a, b: (a @ b)[::2], 1),
        (DEFINITIONS["schedule"], lambda a, b: a @ b, 1),
        (lambda: lambda a, b: product(a, b) * int(a.shape[0]), lambda a, b: a @ b * len(a), 2),
    ],
    ids=["text", "formula", "schedule", "needs numbers"],
)
def test_dynamic_shapes(torch, definition, theirs, graphs):
    from torch._dynamo.testing import CompileCounterWithBackend

    op, counter = tex.torch.op(definition()), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda a, b: op(a, b) * 1, backend=counter, fullgraph=True, dynamic=True)
    for rows in 3, 7:
        a, b = matrices(torch, rows)
        agree(torch, compiled, theirs, a, b)
    assert counter.frame_count == graphs


def test_two_dynamic_batches_stay_dynamic_and_a_number_is_fixed(torch):
    op, graphs = tex.torch.op(lambda x, y, by: (x + y) * by), []
    compiled = torch.compile(op, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for rows, by in (2, 1.0), (3, 1.0), (6, 1.0), (6, 2.5):
        x, y = torch.randn(2, rows).unbind()
        torch.testing.assert_close(compiled(x.clone(), y.clone(), by), (x + y) * by)
    assert len(graphs) == 3


def test_a_cell_can_run_again_with_another_body(torch):
    compiled, x = torch.compile(lambda op, x: op(x) + 0, backend="aot_eager", fullgraph=True), torch.arange(4.0)
    for size in 2, 3:

        @tex.torch.op
        def start(x, size=size):
            return te.compute((size,), lambda i: x[i])

        assert start(x).tolist() == compiled(start, x).tolist() == [*range(size)]


def test_a_gradient_outlives_its_operator(torch):
    y = tex.torch.op(product)(*(tensors := matrices(torch)))
    gc.collect()
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), tensors) for z in (y, torch.matmul(*tensors))))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_of_a_data_loader(torch, start):
    from torch.utils.data import DataLoader

    op, rows = tex.torch.op(lambda batch: topi.stack(batch) * 2), list(torch.randn(4, 1 << 17))
    want = [op(rows[:2]), op(rows[2:])]  # which starts the threads that a fork leaves behind
    loader = DataLoader(rows, 2, collate_fn=op, num_workers=1, multiprocessing_context=start, timeout=120)
    torch.testing.assert_close(list(loader), want)
    assert copy.deepcopy(op) is op


@pytest.mark.parametrize("target", ["cuda", "opencl"])
def test_another_target_takes_tensors_from_the_host(torch, target, built):
    agree(torch, tex.torch.op(product, target=target), torch.matmul, *matrices(torch))
    assert [f.target.kind.device for f in built] == [target] * 2


def test_cuda_follows_the_switches_of_pytorch(torch, built):
    op, a = tex.torch.op(product, target=on(80)), torch.full((64, 64), 1 + 2.0**-15)
    assert torch.equal(op(a, torch.eye(64)), a)
    try:
        torch.set_float32_matmul_precision("high")
        torch.use_deterministic_algorithms(True)
        assert torch.equal(op(a, torch.eye(64)), torch.ones(64, 64))
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.use_deterministic_algorithms(False)
    assert torch.equal(op(a, torch.eye(64)), a)
    assert [(f.target.allows_tf32, f.target.is_deterministic) for f in built] == [(False, False), (True, True)]


@pytest.mark.gpu
def test_it_runs_on_the_current_cuda_stream(torch):
    if not torch.cuda.is_available() or tex.cuda().emulated:
        pytest.skip("there is no GPU")
    op, (a, b) = tex.torch.op(product), (x.cuda() for x in matrices(torch))
    agree(torch, op, torch.matmul, a, b)
    late = torch.zeros_like(a)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would read the zeros
        torch.testing.assert_close(op(late.copy_(a), b), a @ b)


def test_refusals(torch):
    (a, b), op = matrices(torch), tex.torch.op(product)
    fixed = tex.torch.op(*scheduled(*operands()))
    for kind, words, mistake in [
        ("bad-argument", "cannot make an operator of 3", lambda: tex.torch.op(3)),
        ("bad-argument", "needs the list of its tensors", lambda: tex.torch.op(scheduled(*operands())[0])),
        ("bad-argument", "must return a schedule", lambda: tex.torch.op(lambda: None)),
        ("bad-einstein", None, lambda: tex.torch.op("out[I] = ")),
        ("wrong-type", "must return te.Tensors", lambda: tex.torch.op(lambda x: "x")(a)),
        ("argument-mismatch", r"do not fit product\(a, b\)", lambda: op(a)),
        ("argument-mismatch", "none of PyTorch's tensors", lambda: op(1, 2)),
        ("argument-mismatch", "nor a constant", lambda: op(a, b.detach().numpy())),
        ("argument-mismatch", "several devices", lambda: op(a, b.to("meta"))),
        ("not-supported", "view_as_real", lambda: op(a, b.cfloat())),
        ("argument-mismatch", r"b must be a tensor of float32\[4, 5\], not .*float64", lambda: fixed(a, b.double())),
        ("argument-mismatch", "dimension 0 must be 4", lambda: fixed(a, b.T)),
        ("argument-mismatch", "takes 2 value", lambda: fixed(a)),
        ("argument-mismatch", "takes a, b, but it was given 1 value.* and c=", lambda: tex.torch.op(PRODUCT)(a, c=b)),
        ("bad-einstein", "an input is empty", lambda: tex.torch.op(PRODUCT)(a[:, :0], b[:0])),
        ("bad-argument", "a schedule of its own", lambda: fixed.tune(1, a, b)),
        ("bad-argument", "needs the inputs", lambda: tex.torch.CustomOp(PRODUCT)),
        ("bad-argument", "the input a must be a tensor", lambda: tex.torch.CustomOp(PRODUCT, {"a": 1, "b": b})),
    ]:
        with refused(kind, words):
            mistake()


def test_without_the_frameworks_the_install_line_is_given():
    script = """
import sys, tex.torch, tex.tensorflow
assert not {"torch", "tensorflow", "numpy"} & sys.modules.keys()
sys.modules.update(torch=None, tensorflow=None)
for face in tex.torch, tex.tensorflow:
    try:
        face.op
    except tex.TexError as error:
        print(error.fix)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert re.findall(r"pip install .*\[(\w+)\]", printed) == ["torch", "tensorflow"]


# Antares


def test_custom_op_in_its_three_spellings(torch):
    from tex.torch import CustomOp

    a, b = matrices(torch)
    (early,) = CustomOp(server_addr="localhost:8880")("output0[I, J] +=! input0[I, K] * input1[K, J]", [a, b])
    late = CustomOp(ir=PRODUCT, feed_dict={"a": a, "b": b}).to("cpu", torch.float32).emit()
    for result in early, late():
        torch.testing.assert_close(result, a @ b)
    agree(torch, CustomOp(PRODUCT, input_orders={"b": b, "a": a}, device="cpu").emit(), lambda b, a: a @ b, b, a)

    both = CustomOp("z[I] +=! x[I, K]; y[I] = z[I] * 2", {"x": late.output(0)}, extra_outputs=["z"])
    assert (both.output_names, both.output(1)) == (["y", "z"], ("z", "float32", [3]))
    compiled = torch.compile(lambda a, b: both(late(a, b)), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(a, b), ((a @ b).sum(1) * 2, (a @ b).sum(1)))


def test_tuning_commits_records_that_later_builds_use(torch, built):
    a, b = torch.randn(16, 8), torch.randn(8, 32)
    program = tex.einstein(PRODUCT, {"a": "float32[16, 8]", "b": "float32[8, 32]"})
    module = tex.torch.CustomOp(PRODUCT, {"a": a, "b": b})
    module()
    torch.testing.assert_close(module.tune(step=50, timeout=1e-3).tune(use_cache=True).emit()(), a @ b)
    (record,) = tune.read_records(tune.committed.records_file())
    assert len(built) == 2

    other = next(x for x in built[-1].plan.choices.knobs["out.rows"].options if x != record.config["out.rows"])
    tune.committed.commit(dataclasses.replace(record, config={"out.rows": other}), force=True)
    tex.torch.op(program)(a, b)
    assert built[-1].plan.choices.knobs["out.rows"].value == other


def test_tuning_a_call_tunes_its_gradient_too(torch):
    op, (a, b) = tex.torch.op(tex.jit(inputs := operands(), product(*inputs))), matrices(torch)
    results = op.tune(1, a.detach(), b)
    assert [x.best.program.partition("-")[0] for x in results] == ["out", "b.grad"]
    agree(torch, op, torch.matmul, a.detach(), b)


def test_tuning_times_the_data_that_it_is_given(torch, monkeypatch):
    tasks, search = [], tune.search
    monkeypatch.setattr("tex.tune.session.search", lambda task, *x, **y: tasks.append(task) or search(task, *x, **y))
    table, picks = torch.randn(50, 8, dtype=torch.bfloat16, requires_grad=True), torch.tensor([[7, 49], [3, 7]])
    tex.torch.op(lambda table, picks: topi.sum(topi.take(table, picks, 0), 1)).tune(1, table, picks)
    assert len(tasks) == 2
    for task in tasks:
        assert [x.tolist() for x in task.sample.inputs().values()][:2] == [table.tolist(), picks.tolist()]


def test_antares_import_path_leads_here_and_a_refusal_quotes_the_users_line(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import tex.compat, torch; tex.compat.install()\n"
        "from antares_core.frameworks.pytorch.custom_op import CustomOp\n"
        "assert CustomOp is tex.torch.CustomOp\n"
        "tex.torch.op('y[I] = x[I, J]')(torch.ones(2, 2))\n"
    )
    assert "script.py:4" in subprocess.run([sys.executable, script], capture_output=True, text=True).stderr
