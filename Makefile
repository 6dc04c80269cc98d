PYTHON ?= python3
VENV ?= .venv
TEST_EXTRAS ?= test,dev
PYTEST = $(VENV)/bin/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder
INSTALL ?= $(VENV)/bin/python -m pip install

.PHONY: demo test test-slow test-all notebooks lint docs benchmark

demo: $(VENV)/installed-demo
	@rm -rf results/demo
	$(VENV)/bin/ifr evaluate --config=demo --workdir=results/demo

test: $(VENV)/installed-$(TEST_EXTRAS)
	$(PYTEST) -m 'not slow'

test-slow: $(VENV)/installed-$(TEST_EXTRAS)
	$(PYTEST) -m slow

test-all: $(VENV)/installed-$(TEST_EXTRAS)
	$(PYTEST)

notebooks: $(VENV)/installed-$(TEST_EXTRAS)
	$(VENV)/bin/python -m pytest --numprocesses=2 notebooks

lint: $(VENV)/installed-test,dev docs
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/installed-test,dev
	$(VENV)/bin/mkdocs build --strict

benchmark: $(VENV)/installed-test,dev
	$(VENV)/bin/python -m benchmarks.speed
	$(VENV)/bin/python -m benchmarks.heads fewture

# One marker for each list of extras, so that the demo does not install PyTorch.
$(VENV)/installed-%: setup.cfg | $(VENV)/bin/pip
	$(INSTALL) --editable '.[$*]'
	touch '$@'

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
