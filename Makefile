PYTHON ?= python3
BIN := .venv/bin
# Serve's HAProxy mode exists on Linux only.
CONFIG ?= configs/$(if $(filter Darwin,$(shell uname -s)),macos,prod).yaml

.PHONY: install run test test-long lint bench gpu kafka

install: .venv/.installed

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit("Headrace needs Python 3.11 or later: set PYTHON" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'uv>=0.9,<1'
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[dev]'
	touch $@

run: install
	$(BIN)/serve run $(CONFIG)

test: install
	$(BIN)/pytest $(ARGS)

test-long: install
	$(BIN)/pytest -m long $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

gpu: install
	$(BIN)/pytest tests/model/test_gpu.py
	$(BIN)/python -m benchmarks.gpu $(ARGS)

kafka: install
	$(BIN)/python -m devtools.broker
