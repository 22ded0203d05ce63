PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-cluster gpu-check lint format

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[demo,dev]"
	touch $@

demo: install
	@$(BIN)/keblm demo

test: install
	$(BIN)/pytest -m "not slow" --numprocesses 2 --dist loadfile
	$(BIN)/pytest -m "slow and not cluster"

test-cluster: install
	$(BIN)/pytest -m "" tests/cluster tests/test_pipeline.py tests/test_joint_run.py

gpu-check: install
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU.")'
	$(BIN)/python -m pytest -m cuda tests/test_devices.py
	$(BIN)/python -m benchmarks.step --profile
	$(BIN)/python -m benchmarks.step --profile --compile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
