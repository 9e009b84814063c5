PYTHON ?= python3
# Another release of torch gets an environment of its own, as in `make test TORCH=2.11.0`.
TORCH ?= 2.13.0
VENV := .venv$(if $(filter file,$(origin TORCH)),,-$(TORCH))
BIN := $(VENV)/bin

# Name a Python that already has torch's CUDA build, and nothing is installed.
CUDA_PYTHON ?= .venv-cuda/bin/python
CUDA_INSTALLED := $(if $(filter file,$(origin CUDA_PYTHON)),.venv-cuda/installed)
# That Python on a GPU if it finds one, and otherwise on the simulator.
ON_CUDA := PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" PYTHON="$(CUDA_PYTHON)" tools/cudasim/run --unless-gpu

.PHONY: demo test test-cuda gpu-report lint

demo: $(VENV)/installed
	$(BIN)/python examples/finetune.py --compare $(ARGS)

test: $(VENV)/installed
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-cuda: $(CUDA_INSTALLED)
	$(ON_CUDA) -m pytest -m cuda -n 2 -rfEs $(ARGS)

gpu-report: $(CUDA_INSTALLED)
	$(ON_CUDA) benchmarks/gpu_report.py $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv-cuda/installed: pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet torch==2.14.1
	.venv-cuda/bin/pip install --quiet --editable ".[test-cuda]"
	touch $@
