# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt

# Hundreds of processes import the package, which is slow if Python may not write bytecode.
COMPILE = $(BIN)/python -m compileall -q safeloader
PYTEST = $(COMPILE) && $(BIN)/python -m pytest -q -n 2
# The tests of other libraries import them, so they are left out by their folder.
CORE = --ignore=tests/ecosystem

.PHONY: demo test test-all test-slow test-cuda test-shared test-libraries test-windows
.PHONY: lint bench versions

demo: $(VENV)/.has-demo
	$(BIN)/python examples/train.py

test: $(VENV)/.has-test
	$(PYTEST) --dist loadfile $(CORE) -m "not slow and not cuda"

test-all: test test-slow test-cuda test-shared test-libraries

# The user programs share nothing, so they need not stay together on one core.
test-slow: $(VENV)/.has-test
	$(PYTEST) --dist loadfile $(CORE) --ignore=tests/test_cases.py -m "slow and not cuda"
	$(PYTEST) tests/test_cases.py -m slow

test-cuda: export CUDA_VISIBLE_DEVICES = 0,1
test-cuda: $(VENV)/.has-test
	$(COMPILE)
	reason=$$(PYTHONPATH=tests $(BIN)/python -c "import cudasim; print(cudasim.obstacle() or '')") && \
	if [ "$$reason" ]; then echo "Skipped: $$reason"; else \
		tests/cudasim/run $(BIN)/python -m pytest -q -rs -n 2 --dist loadfile $(CORE) -m cuda; \
	fi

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
