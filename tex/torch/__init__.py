"""Tensor expressions as operators of PyTorch. PyTorch is imported with the first use of one of these names."""

from typing import TYPE_CHECKING

from tex.base.lazy_imports import export
from tex.torch.registering import register_with_pytorch

if TYPE_CHECKING:
    from tex.frontend.operators.ahead import load_kernels as load_kernels
    from tex.frontend.operators.operator import build_ahead as build_ahead
    from tex.torch.antares import CustomOp as CustomOp
    from tex.torch.operator import TorchOp

    op = TorchOp

export(__name__)
register_with_pytorch()
