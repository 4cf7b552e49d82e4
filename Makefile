PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
C_SOURCES = $(shell find fastimpl conformance examples tests -name '*.cu' -o -name '*.cuh' -o -name '*.[ch]pp')

.PHONY: run test soak lint peers gpu-check

# Checks fastimpl, and writes reports/latest/index.html. For more: make run ARGS="--level standard"
run: $(READY)
	$(BIN)/python -m conformance run $(ARGS)

test: $(READY) peers
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder $(ARGS)

# The checks that take too long for CI.
soak: $(READY) peers
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -m soak $(ARGS)

# For a machine with a GPU and no network: it installs nothing, and uses the packages that $(PYTHON) has,
# or else those of $(VENV). Everything is left in OUT.
OUT ?= reports/gpu-check
gpu-check:
	python=$(PYTHON); \
	if test -x $(BIN)/python && ! $$python -c 'import cupy, torch, xdist' 2>/dev/null; then python=$(BIN)/python; fi; \
	$$python -m conformance.gpu_check --out "$(OUT)" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run -Werror $(C_SOURCES)
	$(BIN)/lint-imports

# Other people's implementations, each in a folder of its own, for the tests.
peers: $(READY)
	$(BIN)/python peers/install.py

# torch goes first and alone, so that no other package's range chooses its version.
# pip would compile the bytecode on one core. compileall uses all, and fails on files for a later Python.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "This needs Python 3.11 or later, and $(PYTHON) is not. Name another: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) torch
	$(PIP_INSTALL) --editable '.[dev]'
	$(BIN)/python -m compileall -qq -j0 $(VENV)/lib || true
	touch $@
