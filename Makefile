# Each target does its own set-up, in .venv, with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable

# Tests start many processes, and without cached bytecode each would compile Torch and pandas again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint cuda

demo: $(VENV)/installed
	$(BIN)/dgcytof demo --out demo

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(TESTS)

# mypy and import-linter follow directories, not setup.py's mapping, so they check a copy of the installed layout.
lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -Rp engine build/lint/dgcytof && cp -Rp kernels conf build/lint/dgcytof/
	PYTHONPATH=build/lint $(BIN)/lint-imports --no-cache
	$(BIN)/mypy build/lint/dgcytof

# RAPIDS, about 5 GB. Without a GPU, it lets the tests compile the kernels and check the cuDF and cuML calls.
cuda: $(VENV)/installed-cuda

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml setup.py constraints.txt | $(BIN)/python
	@echo "Installing dgcytof into $(VENV), which takes a few minutes the first time."
	$(INSTALL) .
	touch $@

EXTRAS-dev = dev,benchmarks,flowjo
EXTRAS-cuda = cuda

$(VENV)/installed-%: pyproject.toml setup.py constraints.txt | $(BIN)/python
	$(INSTALL) ".[$(EXTRAS-$*)]"
	touch $@ $(VENV)/installed
