import pytest


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    yield torch
    torch.compiler.reset()
