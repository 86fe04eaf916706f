# Everything is installed into a virtual environment, so nothing here needs root.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/installed
# NVIDIA has no wheels for macOS. CUDA is emulated there.
EXTRAS := opencl,hlsl,tune,cluster,serve,onnx,test,lint$(if $(filter Linux,$(shell uname -s)),$(shell echo ,cuda))

# The workers fill the cores already, so OpenBLAS's threads would only spin.
test thorough frameworks sanitize: export OPENBLAS_NUM_THREADS ?= 1

.PHONY: demo notebook test thorough frameworks install-test sanitize lint bench gpu

demo: $(READY)
	$(BIN)/python tutorials/conv2d_baseline.py

# The settings in that folder make a double click open a lesson as a notebook.
notebook: $(READY)-notebook
	$(BIN)/jupyter lab tutorials --LabApp.app_settings_dir="$(CURDIR)/tutorials/.settings" $(JUPYTER_FLAGS)

test: $(READY)
	$(BIN)/python -m pytest -n auto --dist worksteal -m "not thorough and not frameworks and not install"

thorough: $(READY)
	$(BIN)/python -m pytest -n auto --dist worksteal -m "thorough and not frameworks"

# Whole files go to the workers, so that each framework is imported by few of them.
frameworks: $(READY)-frameworks
	$(BIN)/python -m pytest -n auto --dist loadfile -m frameworks

# It needs python3.11, python3.12, python3.13 and QEMU for Arm. TEX_TEST_WHOLE_MATRIX=1 tries each source with each.
install-test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m install tests/manual/test_install.py tests/runtime/test_cross_compiling.py

sanitize: $(READY)
	$(BIN)/python tests/sanitize.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tests/lines.py

bench: $(READY)
	$(BIN)/python benchmarks/matmul.py

# For a machine with an NVIDIA GPU, whose own Python has PyTorch and the dependencies of tex.
gpu:
	TEX_CUDA=gpu $(PYTHON) -m pytest -n auto -k "(cuda or gpu) and not tensorflow and not install"; tested=$$?; \
	TEX_CUDA=gpu $(PYTHON) -m benchmarks.gpu; timed=$$?; \
	TEX_CUDA=gpu $(PYTHON) -m benchmarks.gallery --gpu && exit $$((tested | timed))

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

$(READY)-frameworks: $(READY)
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable ".[torch,tensorflow]"
	touch $@

$(READY)-notebook: $(READY)
	$(BIN)/python -m pip install --quiet --editable ".[notebook]"
	touch $@
