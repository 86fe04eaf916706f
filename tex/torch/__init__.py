"""Tensor expressions as operators of PyTorch. PyTorch is imported with the first use of one of these names."""

from typing import TYPE_CHECKING

from tex.base.lazy_imports import export
from tex.torch.registering import register_with_pytorch

if TYPE_CHECKING:
    from tex.torch.antares import CustomOp as CustomOp
    from tex.torch.operator import TorchOp

    op = TorchOp

export(__name__)
register_with_pytorch()
