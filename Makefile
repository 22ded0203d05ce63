PYTHON ?= python3
BIN := .venv/bin

# Keep the bytecode of this package and its tests, which `install` does not compile.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install browser data demo test test-oldest test-cluster gpu-check lint format docs

install: .venv/installed

# Without bytecode, each of Ray's processes compiles torch anew, and pip would compile on one core.
# torch ships a file that only Python 3.12 parses, hence `|| true`.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[demo,dev,mlflow,wandb]"
	$(BIN)/python -m compileall -qq -j 0 -x '/tests/' .venv/lib || true
	touch $@

# docs/data.md describes SETS and MIRROR.
data: install
	@$(BIN)/python -m benchmarks.open_data $(SETS) $(if $(MIRROR),--mirror '$(MIRROR)')

include benchmarks/reproduce.mk

demo: install
	@$(BIN)/keblm demo

# The report is tested in Chromium. Only root can have it installed here.
browser:
	@{ command -v chromium || command -v chromium-browser || command -v google-chrome; } >/dev/null \
	  || { [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && apt-get update -qq \
	       && apt-get install -qq --yes --no-install-recommends chromium >/dev/null; } \
	  || echo "Chromium is not on the PATH, so its tests are skipped." >&2

# The validator of mappings brings some sixty packages, so it gets an environment of its own.
.venv/sssom/installed: constraints.txt | .venv/installed
	$(PYTHON) -m venv .venv/sssom
	.venv/sssom/bin/pip install --quiet --no-compile --constraint constraints.txt sssom
	touch $@

# This makes the target's environment, with a path file that lends it the packages of ours.
define borrowing_environment
	$(PYTHON) -m venv $(@D)
	$(BIN)/python -c 'import site; print(*site.getsitepackages())' \
	  > "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/ours.pth"
endef

# Exported models are tested on the current libraries, which `adapters` rules out for us.
.venv/current/installed: tests/export/current.txt | .venv/installed
	$(borrowing_environment)
	.venv/current/bin/pip install --quiet --no-compile --no-warn-conflicts --requirement $<
	touch $@

.venv/oldest/installed: pyproject.toml | .venv/installed
	$(borrowing_environment)
	.venv/oldest/bin/pip install --quiet --no-warn-conflicts --editable . "torch==2.11.*"
	touch $@

test: install browser .venv/sssom/installed .venv/current/installed
	$(BIN)/pytest -m "not slow" --numprocesses 2 --dist loadfile
	$(BIN)/pytest -m "slow and not cluster"

test-oldest: install .venv/oldest/installed
	.venv/oldest/bin/python -m pytest -m "not slow" --numprocesses 2 --dist loadfile

test-cluster: install
	$(BIN)/pytest -m "slow or cluster"

gpu-check: install
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU.")'
	$(BIN)/python -m pytest -m cuda tests/train/test_devices.py tests/pretrain/test_on_gpus.py
	if $(BIN)/python -c 'import ray'; then $(BIN)/python -m keblm_ray demo device=cuda --out "$$(mktemp -d)/demo"; fi
	$(BIN)/python -m benchmarks.step --compile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: install
	$(BIN)/python -m keblm_ray.runs.schema > keblm_ray/config/recipe.schema.json
	$(BIN)/python docs/recipe_keys.py > docs/recipe-keys.md
