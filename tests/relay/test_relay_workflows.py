"""What TVM's scripts do around a build: its passes, its sample networks, and fetching files."""

import math
from pathlib import Path

import numpy as np
import pytest

import tex
from tests.support.running import numbers, refused
from tex import relay
from tex.contrib.download import download_testdata
from tex.relay import transform


def test_the_usual_passes_keep_a_functions_meaning_and_others_are_refused():
    x, w = relay.var("x", shape=(2, 3)), relay.var("w")
    mod = tex.IRModule.from_expr(relay.nn.dense(x + relay.const(1.0) * relay.const(2.0), w, units=4))
    passes = [transform.RemoveUnusedFunctions(), transform.ConvertLayout({"nn.conv2d": ["NHWC", "default"]})]
    mod = tex.transform.Sequential([*passes, transform.SimplifyInference(), transform.FuseOps(fuse_opt_level=2)])(mod)
    mod, a, b = transform.FoldConstant()(mod), numbers(2, 3), numbers(4, 3)
    np.testing.assert_allclose(relay.build(mod, params={"w": b})(a), (a + 2) @ b.T, rtol=1e-5, atol=1e-5)
    with refused("bad-argument", "FoldConstant takes a module"):
        transform.FoldConstant()(mod["main"])
    with refused("not-supported", "ToMixedPrecision"):
        transform.ToMixedPrecision("float16")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("make", "millions"),
    [
        (lambda: relay.testing.vgg.get_net(1, (3, 224, 224), 1000, "float32", 16), 138.4),
        (lambda: relay.testing.mobilenet.mobile_net(data_shape=(1, 224, 224, 3), layout="NHWC"), 4.3),
        (lambda: relay.testing.squeezenet.get_net(1, (3, 224, 224), 1000, "1.1", "float32"), 1.2),
        (lambda: relay.testing.inception_v3.get_net(1, 1000, (3, 299, 299), "float32"), 23.9),
    ],
)
def test_a_sample_network_has_its_known_number_of_weights(make, millions):
    net = relay.testing.run_infer_type(make())
    assert net.ret_type.concrete_shape == (1, 1000)
    assert round(sum(math.prod(x.checked_type.concrete_shape) for x in net.params[1:]) / 1e6, 1) == millions


def test_a_file_is_fetched_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_DATA_ROOT_PATH", str(tmp_path / "kept"))
    (source := tmp_path / "labels").write_text("cat")
    path = download_testdata(source.as_uri(), "labels.txt", module="data")
    source.unlink()
    assert download_testdata(source.as_uri(), "labels.txt", module="data") == path
    with refused("bad-file", "cannot download"):
        download_testdata(source.as_uri(), "labels.txt", module="data", overwrite=True)
    assert Path(path) == tmp_path / "kept" / "data" / "labels.txt"
    assert Path(path).read_text() == "cat"
