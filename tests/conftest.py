import os

import pytest

# With a GPU the CUDA tests run on it. Without one they use the emulator, which is asked for so that it does not warn.
if "TEX_CUDA" not in os.environ:
    from tex.runtime.backends.cuda.devices import exists

    os.environ["TEX_CUDA"] = "gpu" if exists(0) else "emulate"


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item):
    """A test with "opencl" in its name or parameters needs a driver. CI has one, so it never skips."""
    import tex

    if "opencl" in item.name and not os.environ.get("CI") and not tex.opencl().exist:
        pytest.skip("there is no OpenCL driver")
