# Each target sets up what it needs. All it takes is Python 3.11+ and make.

PYTHON ?= python3
ARGS ?=
BENCH ?= training

# How many processes share the tests: `auto` is one for each core, and 0 runs them in turn.
JOBS ?= auto

BIN := .venv/bin
PYTEST := pytest --numprocesses $(JOBS) --maxprocesses 8 --dist loadgroup --no-loadscope-reorder
QUICK := tests/core tests/ops tests/graph tests/transforms tests/debug \
	tests/nn tests/static tests/compiler/test_jit.py tests/training/test_fit.py
INSTALLED := .venv/.installed
BENCH_INSTALLED := .venv-bench/.installed
PYTORCH_INSTALLED := .venv-pytorch/.installed

# The kernel named python3 is the virtual environment's, even if the user has one of that name.
export JUPYTER_PREFER_ENV_PATH := 1
# The tests start Python about a hundred times, and each would compile its imports afresh.
unexport PYTHONDONTWRITEBYTECODE
# Jupyter does not start as root unless told to, and in a container there is often no other user.
ALLOW_ROOT := $(if $(filter 0,$(shell id -u)),--allow-root)

.PHONY: help lab setup test test-quick lint test-unit test-notebooks test-browser test-install \
	test-pytorch test-gpu test-oldest notebooks reference screenshots lock bench
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-15s %s\n", $$1, $$2 }' Makefile

lab: setup ## Open JupyterLab on the tutorials
	PATH="$$PWD/$(BIN):$$PATH" $(BIN)/python -m nbtensor lab notebooks $(ALLOW_ROOT) $(ARGS)

setup: $(INSTALLED) ## Install the locked packages and nbtensor into .venv

test: lint ## Run the linters, the tests, the notebooks and the browser tests
	$(BIN)/$(PYTEST) -m "not install and not pytorch" $(ARGS)

test-quick: setup ## Run the tests of the core, in under a minute
	$(BIN)/$(PYTEST) -q $(QUICK) $(ARGS)

lint: setup ## Check style, types and layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-unit: setup ## Run the tests that need no browser
	$(BIN)/$(PYTEST) tests -m "not browser and not install and not pytorch" $(ARGS)

test-notebooks: setup ## Run the notebooks and compare their text with what is saved
	$(BIN)/$(PYTEST) notebooks -m "not pytorch" $(ARGS)

test-browser: setup ## Run the tests that drive JupyterLab in Chromium
	$(BIN)/pytest tests/browser -m "not install and not pytorch" $(ARGS)

test-install: setup ## Install in new environments, and use the views in each front end
	$(BIN)/pytest tests/browser -m install $(ARGS)

test-pytorch: $(PYTORCH_INSTALLED) ## Run the tests and notebooks that need PyTorch, in .venv-pytorch
	.venv-pytorch/bin/$(PYTEST) -m pytorch $(if $(CI),--no-skips) $(ARGS)

# It installs nothing, as the machine may be offline. PYTHON needs NumPy, CuPy, pytest and PyTorch.
test-gpu: ## Run the tests on a GPU, and time training there beside PyTorch
	$(PYTHON) -c 'import nbtensor; nbtensor.gpu()'
	$(PYTHON) -m pytest tests/gpu -m gpu --confcutdir tests/gpu --override-ini addopts=-ra $(ARGS) \
		| tee gpu-tests.txt
	BENCHMARK_THREADS=4 $(PYTHON) -m benchmarks.gpu --output gpu-results.md
	@tail -n 1 gpu-tests.txt | grep -v 'failed\|error' | grep passed

# The floors are resolved by themselves, so that no other package can lift one unseen.
test-oldest: setup ## Run the unit tests with every dependency at its floor, in .venv-oldest
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip compile --quiet --python .venv-oldest pyproject.toml --extra course --extra parquet \
		--resolution lowest --no-deps --output-file .venv-oldest/floors.txt
	$(BIN)/uv pip install --quiet --python .venv-oldest --constraints .venv-oldest/floors.txt \
		--editable ".[course,dev]"
	.venv-oldest/bin/$(PYTEST) -m "not browser and not install and not pytorch" $(or $(ARGS),tests)

notebooks: setup ## Run the notebooks and save their outputs
	$(BIN)/python scripts/run_notebooks.py $(or $(ARGS),notebooks/*.ipynb)

reference: setup ## Write docs/reference/ from the docstrings
	$(BIN)/python scripts/write_reference.py

screenshots: setup ## Take the pictures in docs/images/ again, in JupyterLab
	$(BIN)/python scripts/take_screenshots.py $(ARGS)

LOCK := $(BIN)/uv pip compile pyproject.toml --extra course --universal --python-version 3.11 \
	--custom-compile-command "make lock" --quiet

lock: $(BIN)/uv ## Bring requirements.txt, and Binder's part of it, in line with pyproject.toml
	$(LOCK) --extra dev --output-file requirements.txt $(ARGS)
	echo hatchling | $(LOCK) - --constraints requirements.txt --no-annotate \
		--output-file binder/requirements.txt

bench: $(BENCH_INSTALLED) ## Time training against PyTorch and JAX, or run BENCH=name
	.venv-bench/bin/python -m benchmarks.$(BENCH) $(ARGS)

define make_venv
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "nbtensor needs Python 3.11 or newer, but $(PYTHON) is $$($(PYTHON) --version 2>&1 \
			| grep '^Python' || echo 'not installed')."; \
		echo "Name another one, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; \
		exit 1; } >&2
	$(PYTHON) -m venv $(1)
endef

$(BIN)/uv:
	$(call make_venv,.venv)
	$(BIN)/python -m pip install --quiet --constraint requirements.txt uv

# `install`, not `sync`, which would remove the packages that a user added.
$(INSTALLED): requirements.txt pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --requirements requirements.txt \
		--build-constraints requirements.txt --editable .
	@touch $@

.venv-bench/bin/pip:
	$(call make_venv,.venv-bench)

.venv-pytorch/bin/pip:
	$(call make_venv,.venv-pytorch)

# PyTorch comes by pip, as for the benchmarks. JAX is for the tests that show both libraries' arrays.
$(PYTORCH_INSTALLED): benchmarks/requirements.txt $(INSTALLED) | .venv-pytorch/bin/pip
	$(BIN)/uv pip install --quiet --python .venv-pytorch --requirements requirements.txt \
		--build-constraints requirements.txt --editable .
	.venv-pytorch/bin/python -m pip install --quiet --constraint requirements.txt \
		--constraint benchmarks/requirements.txt torch jax jaxlib
	@touch $@

# pip, not uv, so that pip's settings can supply PyTorch's CPU build.
$(BENCH_INSTALLED): benchmarks/requirements.txt requirements.txt pyproject.toml | .venv-bench/bin/pip
	.venv-bench/bin/python -m pip install --constraint requirements.txt \
		--requirement benchmarks/requirements.txt --editable .
	@touch $@
