PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
TESTS ?= tests
OPTIONS =
# Prints the same for a Python and for a virtual environment that it made. Fails if it is too old.
IDENTIFY := import sys; print(sys.base_prefix, sys.version_info[:2]); sys.exit(sys.version_info < (3, 15))

.PHONY: demo test test-gpu outside lint install dev always

# A chapter of the language reference, which ships with Python. OPTIONS=--compare also times stock attention.
demo: install
	$(BIN)/python -c 'from pydoc_data.topics import topics as t; print(t["specialnames"])' > .venv/demo.txt
	$(BIN)/fewkeys ask ibm-granite/granite-4.0-350m \
		"What is the name of the subclass of Philosopher in the example?" \
		--document .venv/demo.txt $(OPTIONS)
	grep -n "(Philosopher" .venv/demo.txt

test: dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(TESTS)

# Installs nothing, so that it runs without a network. PYTHON must have a CUDA build of torch.
test-gpu:
	PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(PYTHON) scripts/check_gpu.py $(OPTIONS)

outside: dev
	$(INSTALL) --editable '.[outside]'
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 -m outside $(TESTS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/.installed
dev: .venv/.dev-installed

# Checked on every run. A working .venv is kept unless PYTHON is given and is not the one that made it.
.venv/pyvenv.cfg: always
	@if made_by=$$($(BIN)/python -c '$(IDENTIFY)' 2>/dev/null) && $(BIN)/pip --version >/dev/null 2>&1; then \
		[ "$(origin PYTHON)" != file ] || exit 0; \
	else made_by=; fi; \
	if ! wanted=$$($(PYTHON) -c '$(IDENTIFY)' 2>/dev/null); then \
		echo "fewkeys needs Python 3.15 or later, but '$(PYTHON) --version' says: $$($(PYTHON) --version 2>&1)." \
			"Name another, as in: make PYTHON=python3.15" >&2; \
		exit 1; \
	fi; \
	[ "$$made_by" != "$$wanted" ] || exit 0; \
	[ ! -e .venv ] || echo "Making .venv anew, since it is broken or another Python made it."; \
	rm -rf .venv && $(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt .venv/pyvenv.cfg
	@echo "Installing into .venv. The first time takes a few minutes."
	$(INSTALL) --editable .
	touch $@

.venv/.dev-installed: .venv/.installed
	$(INSTALL) --editable '.[dev]'
	touch $@
