# Each target first sets up .venv and installs the wheel there, if it is out of date.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
SOURCES := setup.py pyproject.toml $(shell find csrc fusedops triton_kernels -type f \
	-not -path '*/__pycache__/*' -not -path '*/_built/*')
CPP := $(filter %.cpp %.h,$(SOURCES))

.PHONY: demo test bench wheel lint format aarch64

demo: .venv/installed
	$(BIN)/fusedops demo

test: .venv/installed
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=loadgroup -q $(ARGS)

bench: .venv/installed
	$(BIN)/pytest benchmarks -q $(ARGS)

wheel: .venv/installed

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

# The CPU back end must compile where there is no AVX. Needs a cross compiler.
aarch64: .venv/tools
	for source in csrc/cpu/*.cpp csrc/cpu/simd/*.cpp; do \
		aarch64-linux-gnu-g++ -std=c++20 -O1 -Wall -Werror -Wno-psabi -DFUSEDOPS_ISA=portable -Icsrc \
			-isystem .venv/lib/python*/site-packages/torch/include -c $$source -o /dev/null || exit; \
	done

# A CUDA build of torch brings its own Triton. Otherwise take the oldest, whose binaries load on
# the most drivers.
.venv/tools: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' -r requirements-dev.txt
	$(BIN)/pip show --quiet triton 2>/dev/null || $(BIN)/pip install --quiet triton==3.6.0
	touch $@

.venv/installed: .venv/tools $(SOURCES)
	@echo "Building the wheel: about five minutes on two cores the first time."
	rm -rf dist build/lib.*
	$(BIN)/pip wheel --quiet --no-build-isolation --no-deps --wheel-dir dist .
	$(BIN)/pip install --quiet --force-reinstall --no-deps dist/*.whl
	touch $@
