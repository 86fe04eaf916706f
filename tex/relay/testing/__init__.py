"""Networks with random weights, to try the compiler on."""

from tex.base.lazy_imports import export
from tex.relay.inference import infer_types
from tex.relay.testing import (
    inception_v3 as inception_v3,
    init as init,
    layers as layers,
    mlp as mlp,
    mobilenet as mobilenet,
    resnet as resnet,
    squeezenet as squeezenet,
    vgg as vgg,
)
from tex.relay.testing.init import create_workload as create_workload

run_infer_type = infer_types

export(__name__, inner=["init"])
