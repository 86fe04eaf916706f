"""Random schedules with shared loops and chains give the declared numbers on every target, or are refused."""

import random

import numpy as np
import pytest

import tex
from tests.schedule.test_chains import attention, hard_scores, over
from tests.support.random_sweeps import MASKS, seeds
from tests.support.running import TARGETS, check, numbers
from tex import te

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def shuffle_inner_loops(stage, shared, choose, target):
    inner = stage.leaf_iter_vars[shared:]
    stage.reorder(*sorted(inner, key=lambda _: choose(range(9))))
    for loop in inner:
        if (
            loop.iter_type == loop.DataPar
            and target != "c"
            and "threadIdx.x" not in [x.thread_tag for x in stage.bindings.values()]
        ):
            stage.bind(loop, te.thread_axis("threadIdx.x"))
        elif loop.iter_type == loop.DataPar:
            choose([stage.unroll, stage.vectorize, lambda _: None])(loop)


@pytest.mark.parametrize("seed", seeds(6, 24))
def test_stages_in_shared_loops(seed):
    choose, target = random.Random(seed).choice, TARGETS[seed % 3]
    x = numbers(choose([1, 7, 12]), choose([1, 9, 16]), 2)
    (m, n, _), mask = x.shape, choose([*MASKS.values()]) or (lambda i, j: i >= 0)
    X = te.placeholder((te.var("m") if choose([0, 1]) else m, n, 2), name="X")
    E = te.compute(X.shape, lambda i, j, b: te.if_then_else(mask(i, j), X[i, j, b] * 2, 0.0), "E")
    e, rows = np.where(mask(*np.indices((m, n)))[..., None], x * 2, 0), X.shape[0]
    kinds = [  # each has its axes for the batch, the rows and the columns
        (te.compute(X.shape, lambda i, j, b: E[i, j, b] + 1, "Each"), (2, 0, 1), e + 1),
        (over(n, te.sum, (2, rows), lambda b, i, j: E[i, j, b], "Rows"), (0, 1, 2), e.sum(1).T.copy()),
        (over(rows, te.sum, (n, 2), lambda j, b, i: E[i, j, b], "Columns"), (1, 2, 0), e.sum(0)),
        (over(rows, te.max, (n, 2), lambda j, b, i: E[i, j, b], "Tops"), (1, 2, 0), e.max(0)),
    ]
    kinds = random.Random(seed).sample(kinds, choose([2, 3, 4]))
    s, depth, sizes = te.create_schedule([x for x, *_ in kinds]), choose([1, 2, 3]), (choose([2, 4, 5]), choose([3, 4]))
    for tensor, places, _ in kinds:
        b, i, j = ([*tensor.op.axis, *tensor.op.reduce_axis][x] for x in places)
        s[tensor].reorder(b, *s[tensor].tile(i, j, *sizes))
        shuffle_inner_loops(s[tensor], 3, choose, target)
    leader, *followers = (s[x] for x, *_ in kinds)
    if target == "c":
        leader.parallel(leader.leaf_iter_vars[0])
    else:
        leader.bind(leader.leaf_iter_vars[0], te.thread_axis("blockIdx.x"))
    for stage in followers:
        stage.compute_with(leader, leader.leaf_iter_vars[depth - 1])
    s[E].compute_at(leader, leader.leaf_iter_vars[choose(range(depth))])
    if depth == 3 and not any(x.name == "Each" for x, *_ in kinds):
        leader.skip_masked(leader.leaf_iter_vars[2])
    check(s, [X, *(x for x, *_ in kinds)], [x], *(x for *_, x in kinds), target=target)


@pytest.mark.parametrize("seed", seeds(6, 18))
def test_chains_with_masked_rows_and_infinities(seed):
    choose, target = random.Random(seed).choice, TARGETS[seed % 3]
    rows, terms, mask, split = choose([7, 12]), choose([2, 16, 21]), choose([*MASKS.values()]), choose([False, True])
    how = choose([{"where": mask}, {"score": lambda x, i, j: te.if_then_else(mask(i, j), x, -np.inf)}]) if mask else {}
    inputs, S, (M, L, Y) = attention(rows, terms, guarded=choose([False, True]), **how)
    arrays = hard_scores(rows, terms), numbers(terms, 3)
    tex.build(te.create_schedule(Y.op), [*inputs, Y])(*arrays, wanted := np.empty((rows, 3), "float32"))

    s = te.create_schedule(Y.op)
    *_, last = s.chain([M, L, Y], choose([1, 4, 5, 32]), split)
    strip, row = s[Y].split(Y.op.axis[0], choose([1, 3, 4]))
    if target != "c":
        s[Y].bind(strip, te.thread_axis("blockIdx.x"))
        s[Y].bind(row, te.thread_axis("threadIdx.x"))
    s[M].compute_inline()
    place = choose([strip, row]) if target == "c" else row
    for stage in s.stages:
        if stage is s[last] or stage.name.endswith((".total", ".has_terms")):
            stage.compute_at(s[Y], place)
    s[S].compute_at(s[last], tiles := s[last].leaf_iter_vars[0])
    if not split:
        s[last].skip_masked(tiles)
    device = tex.device(target)
    result = tex.nd.empty(wanted.shape, "float32", device)
    tex.build(s, [*inputs, Y], target)(*(tex.nd.array(x, device) for x in arrays), result)
    np.testing.assert_allclose(result.numpy(), wanted, rtol=2e-5, atol=1e-5)
