# Each target sets up what it needs under this folder. None needs root.
PYTHON ?= python3
PIP := pip install --quiet --constraint constraints.txt
PYTEST := .venv-test/bin/pytest --dist=loadfile --no-loadscope-reorder
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(shell find csrc -type f)

# The tests start thousands of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint bench gpu

demo: .venv-demo/installed
	.venv-demo/bin/slurmft run demo run.dir=runs/demo-$$(date +%Y%m%d-%H%M%S) \
		'faults=["kill-worker:rank=1,step=15", "kill-host:rank=2,step=35"]'

test: .venv-test/installed
	$(PYTEST) --numprocesses=2 -m 'not slow and not gpu'

test-slow: .venv-test/installed
	$(PYTEST) --numprocesses=4 -m 'slow and not gpu'
	$(PYTEST) --numprocesses=2 tests/adapters

lint: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports
	find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh' \
		| xargs .venv-test/bin/clang-format --dry-run --Werror

bench: .venv-bench/installed
	for script in stall restore memory scale recovery load stragglers corruption dashboard; do \
		.venv-bench/bin/python bench/$$script.py; done

gpu:
	bench/gpu.sh

.venv-demo/installed: EXTRAS :=
.venv-test/installed: EXTRAS := [test,lint]
.venv-bench/installed: EXTRAS := [bench]

.venv-%/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/$(PIP) --editable '.$(EXTRAS)'
	touch $@
