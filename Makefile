PYTHON ?= python3
VENV ?= .venv
TEST_EXTRAS ?= test,dev

.PHONY: demo test notebooks lint benchmark

demo: $(VENV)/installed-demo
	@rm -rf results/demo
	$(VENV)/bin/ifr evaluate --config=demo --workdir=results/demo

test: $(VENV)/installed-$(TEST_EXTRAS)
	$(VENV)/bin/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

notebooks: $(VENV)/installed-$(TEST_EXTRAS)
	$(VENV)/bin/python -m pytest --numprocesses=2 notebooks

lint: $(VENV)/installed-test,dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

benchmark: $(VENV)/installed-test,dev
	$(VENV)/bin/python -m benchmarks.speed
	$(VENV)/bin/python -m benchmarks.fewture

# One marker for each list of extras, so that the demo does not install PyTorch.
$(VENV)/installed-%: setup.cfg | $(VENV)/bin/pip
	$(VENV)/bin/python -m pip install --editable '.[$*]'
	touch '$@'

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
