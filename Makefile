PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
TESTS ?= tests

.PHONY: demo test outside lint install dev

# The prompt is the language reference's chapter on types, which ships with Python.
demo: install
	$(BIN)/python -X utf8 -c 'from pydoc_data.topics import topics; print(topics["types"])' > .venv/demo.txt
	$(BIN)/fewkeys generate HuggingFaceTB/SmolLM2-135M-Instruct --attention nsa \
		--prompt-file .venv/demo.txt --max-prompt-tokens 8000

test: dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(TESTS)

outside: dev
	$(INSTALL) --editable '.[outside]'
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 -m outside $(TESTS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/.installed
dev: .venv/.dev-installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv. The first time takes a few minutes."
	$(INSTALL) --editable .
	touch $@

# A CUDA build of torch brings the one Triton release that it accepts, so constraints.txt cannot pin it.
.venv/.dev-installed: .venv/.installed
	$(BIN)/python -c 'import triton' 2>/dev/null || $(INSTALL) 'triton==3.6.0; sys_platform == "linux"'
	$(INSTALL) --editable '.[dev]'
	touch $@
