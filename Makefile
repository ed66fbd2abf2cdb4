# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt

# Hundreds of processes import the package, which is slow if Python may not write bytecode.
COMPILE = $(BIN)/python -m compileall -q safeloader
PYTEST = $(COMPILE) && $(BIN)/python -m pytest -q -n 2
# Nearly every test in these files runs a whole program, and so starts several interpreters.
WHOLE_PROGRAMS = tests/snapshot/test_state.py tests/engine/test_share_imports.py \
	tests/tools/test_benchmark.py tests/tools/test_cli_bench.py
# The tests in these files kill, stall or interrupt processes, and so keep starting new workers.
FAULTS = tests/engine/test_faults.py tests/engine/test_interrupts.py tests/engine/test_lifetime.py \
	tests/engine/test_soak.py
NOT_CORE = tests/ecosystem tests/test_cases.py $(WHOLE_PROGRAMS) $(FAULTS)

.PHONY: demo test test-all test-faults test-programs test-shared test-libraries test-windows
.PHONY: lint bench versions

demo: $(VENV)/.has-demo
	$(BIN)/python examples/train.py

test: $(VENV)/.has-test
	$(PYTEST) --dist loadfile $(addprefix --ignore=,$(NOT_CORE))

test-all: test test-faults test-programs test-shared test-libraries

test-faults: $(VENV)/.has-test
	$(PYTEST) --dist loadfile $(FAULTS)

test-programs: $(VENV)/.has-test
	$(PYTEST) --dist loadfile $(WHOLE_PROGRAMS)
	$(PYTEST) tests/test_cases.py

test-shared: export SAFELOADER_SHARE_IMPORTS = 1
test-shared: $(VENV)/.has-test
	$(PYTEST) tests/test_cases.py

test-libraries: $(VENV)/.has-test-libraries
	$(PYTEST) --dist loadfile tests/ecosystem

test-windows:
	PYTHON=$(PYTHON) .ci/windows

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	for platform in linux win32 darwin; do $(BIN)/mypy --platform $$platform || exit 1; done

bench: $(VENV)/.has-test-libraries $(VENV)/.has-peers
	$(COMPILE)
	status=0; for part in "jobs --rounds 3" throughput startup auto; do \
		$(BIN)/python -m benchmarks $$part || status=1; \
	done; exit $$status

versions:
	.ci/versions

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The package is installed once, and each dependency group once, until these files change.
# pip reads groups from version 25.1 on, and a new environment may come with an older pip.
$(VENV)/.has-package: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --editable ".[bench]"
	touch $@

$(VENV)/.has-peers: $(VENV)/.has-package
	$(INSTALL) --editable ".[peers]"
	touch $@

$(VENV)/.has-%: $(VENV)/.has-package
	$(INSTALL) --group $*
	touch $@
