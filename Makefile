# Each target makes the virtual environment and installs what it needs first.
PYTHON ?= python3
VENV ?= .venv
# 1 installs the cuda extra. The default is 1 where an NVIDIA driver answers.
CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo 1)

BIN := $(abspath $(VENV))/bin
PIP := "$(BIN)/python" -m pip install --quiet --disable-pip-version-check
# The tests start mpiexec and other commands of the environment by name.
export PATH := $(BIN):$(PATH)

ifeq ($(CUDA),1)
PYCUDA := $(VENV)/.pycuda
RUN_EXTRAS := [cuda]
DEV_EXTRAS := [dev,cuda,nccl]
else
DEV_EXTRAS := [dev]
endif
RUN := $(VENV)/.installed-run$(if $(PYCUDA),-cuda)
DEV := $(VENV)/.installed-dev$(if $(PYCUDA),-cuda)

.PHONY: example test lint bench

example: $(RUN)
	"$(BIN)/python" examples/cnn.py $(ARGS)

# One BLAS thread for each worker, since the workers already fill the cores.
test: lint
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 "$(BIN)/python" -m pytest -n auto $(ARGS)

lint: $(DEV)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

bench: $(VENV)/.installed-peers
	"$(BIN)/python" -m benchmarks $(ARGS)

$(VENV)/.installed-peers: $(DEV)
	$(PIP) --editable ".[bench]"
	@touch "$@"

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "minidl needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv "$(VENV)"

$(VENV)/.pycuda: | $(VENV)/bin/pip
	"$(BIN)/python" tools/build_pycuda.py "$(VENV)/wheels"
	$(PIP) "$(VENV)"/wheels/pycuda-*.whl
	@touch "$@"

$(RUN): pyproject.toml | $(VENV)/bin/pip $(PYCUDA)
	$(PIP) --editable ".$(RUN_EXTRAS)"
	@touch "$@"

$(DEV): pyproject.toml | $(VENV)/bin/pip $(PYCUDA)
	$(PIP) --editable ".$(DEV_EXTRAS)"
	@touch "$@"
