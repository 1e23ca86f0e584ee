# Each target sets up .venv itself. PYTHON=/path/to/python uses that environment instead.

PINS := torch==2.13.0 jax==0.10.2
EXTENSION := jaxtorch_prim/_native.abi3.so
OUT ?= results/gpu-check
PART ?= all

ifdef PYTHON
GPU_PYTHON := $(PYTHON)
else
PYTHON := $(CURDIR)/.venv/bin/python
GPU_PYTHON := python3
DEV_ENV := .venv/.has-dev
BENCH_ENV := .venv/.has-bench
endif

# So that an existing environment runs this checkout too.
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: help demo test build lint lint-python lint-types lint-cpp bench conformance stress \
	sanitize gpu-check clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-12s %s\n", $$1, $$2}' Makefile

demo: build ## Train a small PyTorch transformer with optax
	"$(PYTHON)" examples/demo.py $(ARGS)

test: build ## Run the tests; ARGS="..." goes to pytest
	"$(PYTHON)" -m pytest $(ARGS)

build: $(DEV_ENV) $(EXTENSION) ## Compile the native handler in place

# torch2jax compiles itself with ninja, which it looks for on PATH.
bench: build $(BENCH_ENV) ## Run the benchmarks; ARGS="--quick" or ARGS="--only SUITE"
	PATH="$$(dirname "$$(command -v "$(PYTHON)")"):$$PATH" \
		"$(PYTHON)" -m bench --out results/bench $(ARGS)

conformance: build ## Compare with PyTorch, operator by operator
	"$(PYTHON)" -m conformance $(ARGS)

stress: build ## Run the long stress test
	"$(PYTHON)" tests/safety/stress.py $(ARGS)

sanitize: build ## Run the handler under the sanitizers
	bash tests/safety/sanitize.sh "$(PYTHON)"

gpu-check: ## Build, test and benchmark on a GPU, offline; PART=... OUT=...
	"$(GPU_PYTHON)" scripts/gpu_check.py --out "$(OUT)" $(PART)

lint: lint-python lint-types lint-cpp ## Check style, types and compiler warnings

lint-python: $(DEV_ENV)
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .

# mypy cannot follow jaxtorch_prim.kernels into kernels/, so it reads a copy laid out as installed.
lint-types: $(DEV_ENV)
	rm -rf build/typecheck && mkdir -p build/typecheck
	cp -rp jaxtorch_prim $(wildcard bench conformance) scripts setup.py build/typecheck
	cp -p kernels/*.py build/typecheck/jaxtorch_prim/kernels
	python="$$("$(PYTHON)" -c 'import sys; print(sys.executable)')" && cd build/typecheck && \
		PYTHONPATH= "$$python" -m mypy --config-file ../../pyproject.toml \
		--cache-dir ../../.mypy_cache .

lint-cpp: $(DEV_ENV)
	"$(PYTHON)" -c 'import clang_format; clang_format.clang_format()' --dry-run -Werror \
		$(wildcard cuda/*.cc cuda/*.h)
	JAXTORCH_PRIM_WERROR=1 "$(PYTHON)" setup.py -q build_ext --force -b build/lint -t build/lint

clean: ## Remove what was built, but keep .venv
	rm -rf build dist $(EXTENSION)

# The folder is a prerequisite so that removing a source file rebuilds too.
$(EXTENSION): cuda $(wildcard cuda/*.cc cuda/*.h) setup.py | $(DEV_ENV)
	"$(PYTHON)" setup.py -q build_ext --inplace --force

.venv/bin/pip:
	python3 -m venv .venv

.venv/.has-dev: pyproject.toml | .venv/bin/pip
	"$(PYTHON)" -m pip install $(PINS) 'setuptools>=77' --editable '.[test,lint]'
	touch $@

.venv/.has-bench: .venv/.has-dev
	"$(PYTHON)" -m pip install $(PINS) --editable '.[bench]'
	touch $@
