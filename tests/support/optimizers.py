"""Compiling with less effort, for the tests whose subject is not what an optimizer makes of the generated code.

Half of a small test's time goes to the compilers after tex.
"""

from contextlib import contextmanager

import pytest

from tex.runtime.backends.cuda.emulator import device
from tex.runtime.call import host_code


@contextmanager
def light_c(picks=lambda units: True):
    """Spare the C compiler. The results are the same, since it may neither fuse nor reorder floats at any level."""
    usual = host_code.compile_and_load

    def lightly(units, flags, imports=()):
        return usual(units, [*flags, "-O1"] if picks(units) else flags, imports)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host_code, "compile_and_load", lightly)
        yield


@contextmanager
def light_gpus():
    """Spare PoCL and the emulator, which only stand in for a GPU's compiler, and the host's code that launches."""
    with pytest.MonkeyPatch.context() as patch, light_c(lambda units: any("runtime->launch" in x for x in units)):
        patch.setenv("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")
        patch.setattr(device, "_FLAGS", (*device._FLAGS, "-O1"))
        yield
