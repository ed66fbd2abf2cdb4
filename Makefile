# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-libraries test-windows lint bench versions

demo: $(VENV)/.has-demo
	$(BIN)/python examples/train.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --ignore tests/ecosystem

test-libraries: $(VENV)/.has-test-libraries
	$(BIN)/python -m pytest -q -n 2 --dist loadfile tests/ecosystem

test-windows:
	PYTHON=$(PYTHON) .ci/windows

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	for platform in linux win32 darwin; do $(BIN)/mypy --platform $$platform || exit 1; done

bench: $(VENV)/.has-test $(VENV)/.has-peers
	$(BIN)/python benchmarks/run.py

versions:
	.ci/versions

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
