"""A model's run as one CUDA graph, against the stand-in."""

import gc

import numpy as np
import pytest

import tex
from tests.graph.test_varying_models import check, decoder
from tests.runtime.cuda.test_cuda_graphs import STREAM, WAITS, called, on_gpu
from tests.support.running import numbers, refused
from tests.support.stand_in_driver import calls, needs_x86_linux, play, run_alone
from tex import te, topi


def compiled(driver, graph):
    driver.emulate((model := graph.compile("cuda")).lib)
    return model


def a_second_run_of_some_sizes_is_captured_and_later_ones_replay(driver):
    graph, reference = decoder()
    model = compiled(driver, graph)
    check(model, reference, [(1, n) for n in range(6)])
    assert not driver.executables  # a decoder's sizes never come again
    check(model, reference, [(2, 9), (2, 9), (1, 3), (0, 0), (1, 3), (0, 0), (2, 9)])
    assert len(driver.executables) == 3

    given = [(numbers(2, 8) * n, numbers(9, 8)) for n in (1, 2, 3)]
    arrays = [on_gpu(*x) for x in given]
    del driver.log[:]
    results = [model(*x) for x in arrays]
    assert len(calls("cuGraphLaunch")) == 3
    assert called(driver).isdisjoint({"cuLaunchKernel", *WAITS})
    for x, got in zip(given, results, strict=True):
        np.testing.assert_allclose(got[0].numpy(), reference(*x)[0], rtol=1e-4, atol=1e-7)

    check(model, reference, [(2, 300), (2, 9), (2, 9)])  # the memory has moved, so the graphs are made anew
    assert len(driver.executables) == 1
    del model
    gc.collect()
    assert not any([driver.executables, driver.graphs, driver.user_objects])


def an_executor_replays_on_its_own_arrays(driver):
    graph, reference = decoder()
    executor, (x, cache) = compiled(driver, graph).executor(), on_gpu(numbers(2, 8), numbers(3, 8))
    executor.run(x=x, cache=cache)
    del driver.log[:]
    executor.set_input("x", x)
    for _ in range(3):
        executor.run()
    assert (len(calls("cuGraphLaunch")), len(calls("cuMemcpyDtoDAsync"))) == (3, 1)
    assert called(driver).isdisjoint(WAITS)
    np.testing.assert_allclose(executor.get_output(1).numpy(), reference(x.numpy(), cache.numpy())[1], rtol=1e-4)


def lookup(driver):
    Keys, Table = te.placeholder((te.var("n"),), "int32", "keys"), te.placeholder((5,), name="Table")
    Found = te.compute(Keys.shape, lambda i: Table[Keys[i]])
    return compiled(driver, tex.Graph(Keys, topi.nn.softmax(Found) * 0 + Found, {Table: np.arange(5)}))


def a_replay_reports_a_bad_index(driver):
    model = lookup(driver)
    for _ in range(3):
        assert model([4, 1]).tolist() == [4, 1]
        with refused("index-out-of-bounds", r"(?s)Table.* 7\b.*the call"):
            model([0, 7])
    assert calls("cuGraphLaunch")


def a_capture_that_fails_leaves_the_plain_way(driver):
    model = lookup(driver)
    driver.failures["cuGraphInstantiateWithFlags"] = driver.NOT_SUPPORTED
    assert [model([n, 1]).tolist() for n in range(4)] == [[n, 1] for n in range(4)]
    assert len(calls("cuStreamBeginCapture")) == 1
    assert not any([calls("cuGraphLaunch"), driver.graphs, driver.captures])


def a_call_follows_the_stream_of_pytorch_and_joins_its_capture(driver):
    model, (keys,) = lookup(driver), on_gpu(np.int32([3, 2]))
    torch = driver.Torch(STREAM)
    results = [model(torch.tensor(keys)) for _ in range(3)]
    assert {stream for _, stream in calls("cuGraphLaunch")} == {STREAM}
    with driver.capture(STREAM) as graph:
        result = model(torch.tensor(keys))
    assert [x.numpy().tolist() for x in results] == [[3, 2]] * 3
    del model
    gc.collect()
    keys.copyfrom([0, 4])
    graph.replay()
    assert result.numpy().tolist() == [0, 4]
    graph.destroy()


@needs_x86_linux
@pytest.mark.thorough
def test_a_model_is_one_graph_on_cuda():
    run_alone(__name__)


if __name__ == "__main__":
    play(
        [
            a_second_run_of_some_sizes_is_captured_and_later_ones_replay,
            an_executor_replays_on_its_own_arrays,
            a_replay_reports_a_bad_index,
            a_capture_that_fails_leaves_the_plain_way,
            a_call_follows_the_stream_of_pytorch_and_joins_its_capture,
        ]
    )
