# Each target installs what it needs into .venv, which BASE_PYTHON creates.
# PYTHON=/path/to/python uses that environment instead, as it is.

EXTENSION := jaxtorch_prim/_native.abi3.so
BASE_PYTHON ?= python3
DIST ?= dist
OUT ?= results/gpu-check
# The CUDA build of JAX gets an environment of its own, since it warns where there is no GPU.
VENV := $(if $(filter test-cuda rehearse,$(MAKECMDGOALS)),.venv-cuda,.venv)

ifdef PYTHON
GPU_PYTHON := $(PYTHON)
else
PYTHON := $(CURDIR)/$(VENV)/bin/python
GPU_PYTHON := python3
extra = $(VENV)/.has-$(1)
endif

# So that an existing environment runs this checkout too.
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
WITH_SCRIPTS = PATH="$$(dirname "$$(command -v "$(PYTHON)")"):$$PATH"

.PHONY: help demo test test-all test-cuda build wheel cross lint lint-python lint-types lint-cpp \
	bench conformance fuzz stress sanitize gpu-check rehearse docs clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-12s %s\n", $$1, $$2}' Makefile

demo: build ## Train a small PyTorch transformer with optax
	"$(PYTHON)" examples/demo.py $(ARGS)

# Torch's threads spin while they wait, which starves the other test processes.
test test-all test-cuda: export OMP_NUM_THREADS ?= 1
# One process for each core, up to eight, since each takes gigabytes. ARGS="-n 0" uses just one.
PYTEST = -m pytest --numprocesses logical --maxprocesses 8 --dist worksteal

test: $(call extra,test) build ## Run the tests but the long suites; ARGS="..." goes to pytest
	"$(PYTHON)" $(PYTEST) --long none $(ARGS)

test-all: $(call extra,test) build ## Run every test but those of test-cuda
	"$(PYTHON)" $(PYTEST) $(ARGS)

STAND_IN = "$(PYTHON)" tests/stand_in/run.py

test-cuda: $(call extra,test-cuda) build ## Run the CUDA path on a stand-in driver, with no GPU
	$(STAND_IN) --devices 2 $(PYTEST) tests/stand_in $(ARGS)
	$(STAND_IN) --devices 1 $(PYTEST) tests/stand_in/test_step_counts.py $(ARGS)

build: $(call extra,demo) $(EXTENSION) ## Compile the native handler in place

# auditwheel looks for patchelf on PATH.
wheel: $(call extra,wheel) ## Build one abi3 manylinux wheel into dist/
	rm -rf build/wheel
	"$(PYTHON)" -m build --no-isolation --outdir build/wheel
	$(WITH_SCRIPTS) "$(PYTHON)" -m auditwheel repair --wheel-dir "$(DIST)" build/wheel/*.whl

# It does not link, for which Zig would first spend minutes on building its C++ library.
CROSS_OBJECTS := $(foreach platform,aarch64-macos aarch64-linux-gnu, \
	$(patsubst cuda/%.cc,build/cross/$(platform)/%.o,$(wildcard cuda/*.cc)))

cross: $(CROSS_OBJECTS) ## Compile the handler for macOS and Linux on Arm, with warnings as errors

build/cross/flags: setup.py | $(call extra,cross)
	mkdir -p $(@D)
	"$(PYTHON)" -c 'import setup, shlex; print(shlex.join(setup.compiler_flags()))' >$@.part
	"$(PYTHON)" -c 'import sysconfig; print("-I", repr(sysconfig.get_path("include")))' >>$@.part
	mv $@.part $@

build/cross/%.o: build/cross/flags $(wildcard cuda/*.cc cuda/*.h)
	mkdir -p $(@D)
	"$(PYTHON)" -m ziglang c++ -target $(*D) @$< -Werror -O0 -c cuda/$(*F).cc -o $@

# torch2jax compiles itself with ninja, which it looks for on PATH.
bench: $(call extra,bench) build ## Run the benchmarks; ARGS="--quick" or ARGS="--only SUITE"
	$(WITH_SCRIPTS) "$(PYTHON)" -m bench --out results/bench $(ARGS)

conformance: $(call extra,test) build ## Compare with PyTorch, operator by operator
	"$(PYTHON)" -m conformance $(ARGS)

fuzz: $(call extra,test) build ## Compare with PyTorch, on 5,000 generated programs and 2,000 scenarios
	"$(PYTHON)" -m conformance.fuzz $(ARGS)
	"$(PYTHON)" -m conformance.scenarios $(ARGS)

stress: $(call extra,test) build ## Run the long stress test
	"$(PYTHON)" tests/safety/stress.py $(ARGS)

sanitize: $(call extra,test) build ## Run the handler under the sanitizers
	bash tests/safety/sanitize.sh "$(PYTHON)"

gpu-check: ## Build, test and benchmark on a GPU, offline, in nine minutes; PART=... OUT=...
	"$(GPU_PYTHON)" -m gpu_check --out "$(OUT)" $(PART) $(ARGS)

rehearse: $(call extra,test-cuda) build ## Run gpu-check on the stand-in driver, with no GPU
	$(STAND_IN) -m pytest --capture no tests/rehearsal $(ARGS)

docs: $(call extra,docs) ## Build the manual into build/site, and fail on any warning
	NO_MKDOCS_2_WARNING=1 "$(PYTHON)" -m mkdocs build $(ARGS)

lint: lint-python lint-types lint-cpp ## Check style, types and compiler warnings

lint-python: $(call extra,lint)
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .

# mypy cannot follow jaxtorch_prim.kernels into kernels/, so it reads a copy laid out as installed.
lint-types: $(call extra,lint)
	rm -rf build/typecheck && mkdir -p build/typecheck
	cp -rp jaxtorch_prim bench conformance gpu_check mkdocs_hooks setup.py build/typecheck
	cp -p kernels/*.py build/typecheck/jaxtorch_prim/kernels
	python="$$("$(PYTHON)" -c 'import sys; print(sys.executable)')" && cd build/typecheck && \
		PYTHONPATH= MYPY_CACHE_DIR="$${MYPY_CACHE_DIR:-../../.mypy_cache}" \
		"$$python" -m mypy --config-file ../../pyproject.toml .

lint-cpp: $(call extra,lint)
	"$(PYTHON)" -c 'import clang_format; clang_format.clang_format()' --dry-run -Werror \
		$(wildcard cuda/*.cc cuda/*.h tests/stand_in/driver/*)
	JAXTORCH_PRIM_WERROR=1 "$(PYTHON)" setup.py -q build_ext --force -b build/lint -t build/lint

clean: ## Remove what was built, but keep .venv
	rm -rf build dist $(EXTENSION)

# The folder is a prerequisite so that removing a source file rebuilds too.
$(EXTENSION): cuda $(wildcard cuda/*.cc cuda/*.h) setup.py | $(call extra,demo)
	"$(PYTHON)" setup.py -q build_ext --inplace --force

$(VENV)/bin/pip:
	"$(BASE_PYTHON)" -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/pip
	"$(PYTHON)" -m pip install 'setuptools>=77' --editable '.[$*]'
	touch $@
