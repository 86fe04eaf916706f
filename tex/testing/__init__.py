"""Checking numbers, and running a test on each target that is present. Only the decorators need pytest."""

from typing import TYPE_CHECKING

from tex.base.lazy_imports import export
from tex.testing.checks import (
    assert_allclose as assert_allclose,
    assert_prim_expr_equal as assert_prim_expr_equal,
    device_enabled as device_enabled,
    enabled_targets as enabled_targets,
    refused as refused,
)
from tex.testing.gradients import check_numerical_grads as check_numerical_grads

if TYPE_CHECKING:
    from tex.testing.decorators import (
        exclude_targets as exclude_targets,
        fixture as fixture,
        known_failing_targets as known_failing_targets,
        main as main,
        parameter as parameter,
        parameters as parameters,
        parametrize_targets as parametrize_targets,
        requires_cuda as requires_cuda,
        requires_gpu as requires_gpu,
        requires_llvm as requires_llvm,
        requires_metal as requires_metal,
        requires_opencl as requires_opencl,
        requires_rocm as requires_rocm,
        requires_tensorcore as requires_tensorcore,
        requires_vulkan as requires_vulkan,
        uses_gpu as uses_gpu,
    )

export(__name__)
