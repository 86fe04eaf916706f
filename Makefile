# Everything is installed into a virtual environment, so nothing here needs root.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/installed
# NVIDIA has no wheels for macOS. CUDA is emulated there.
EXTRAS := opencl,hlsl,tune,cluster,serve,onnx,test,lint$(if $(filter Linux,$(shell uname -s)),$(shell echo ,cuda))

.PHONY: demo test thorough sanitize lint bench gpu

demo: $(READY)
	$(BIN)/python tutorials/conv2d_baseline.py

test: $(READY)
	$(BIN)/python -m pytest -n auto --dist worksteal -m "not thorough"

thorough: $(READY)
	$(BIN)/python -m pytest -n auto --dist worksteal -m thorough

sanitize: $(READY)
	$(BIN)/python tests/sanitize.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python benchmarks/matmul.py
	$(BIN)/python benchmarks/overheads.py

# For a machine with an NVIDIA GPU, whose own Python has PyTorch and the dependencies of tex.
gpu:
	TEX_CUDA=gpu $(PYTHON) -m pytest -n auto -k "cuda or gpu"
	TEX_CUDA=gpu PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(PYTHON) benchmarks/gpu.py

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
