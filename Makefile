# Each target first sets up .venv and installs fusedops there, if it is out of date.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
# What `test` and `bench` precompile: for this machine's GPU, if it has one.
ARCHITECTURES := $(or $(FUSEDOPS_ARCHITECTURES),native)
INSTALLED := .venv/installed-$(ARCHITECTURES)
SOURCES := setup.py pyproject.toml $(shell find csrc fusedops triton_kernels -type f \
	-not -path '*/__pycache__/*' -not -path '*/_built/*')
CPP := $(filter %.cpp %.h,$(SOURCES))
KERNEL_TESTS := $(wildcard tests/*/test_*values.py tests/*/test_*errors.py) \
	tests/formats/test_weight.py tests/formats/test_pack.py tests/fuser/test_fuse_rows.py \
	$(addprefix tests/ops/test_,layouts.py cpu_layouts.py quantize_dynamic.py fuzz.py)

LLAMA_CPP := $(CURDIR)/build/llama.cpp

# Python compiles and caches the few modules that are imported, where pip would compile them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-bare bench figures wheel lint format aarch64 architectures sanitize memcheck racecheck

# Any install will do. A new one precompiles nothing: a GPU then compiles the few kernels it needs.
demo: .venv/transformers $(or $(wildcard .venv/installed-*),.venv/installed-none)
	$(BIN)/fusedops run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" \
		--format Q8_0 --max-tokens 100

# Idle OpenMP threads would spin on the cores that the other workers need.
test: .venv/tools $(INSTALLED)
	PATH=$$PATH:$(LLAMA_CPP)/bin OMP_WAIT_POLICY=PASSIVE \
		$(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=loadgroup -q $(ARGS)

bench: .venv/tools $(INSTALLED)
	$(BIN)/pytest benchmarks -q $(ARGS)

# After `make bench ARGS=--record`.
figures: .venv/tools
	$(BIN)/python benchmarks/tables.py
	$(BIN)/python benchmarks/chart.py

# With micromamba, conda-forge's compiler builds for glibc 2.28, as torch does. Otherwise the wheel
# needs a system about as new as this one.
ifneq ($(shell command -v micromamba),)
TOOLCHAIN := $(CURDIR)/build/toolchain
OLD_SYSTEM := CXX=$(TOOLCHAIN)/bin/$(shell uname -m)-conda-linux-gnu-g++ \
	LDFLAGS='-s $(TOOLCHAIN)/newer.a -Wl,--exclude-libs,ALL,--no-undefined'
PLATFORM := --plat manylinux_2_28_$(shell uname -m)
wheel: $(TOOLCHAIN)/newer.a
test: $(LLAMA_CPP)/bin/llama-quantize
endif

# It judges the GGUF files that we write. Without it, those tests are skipped.
$(LLAMA_CPP)/bin/llama-quantize:
	rm -rf $(LLAMA_CPP)
	micromamba create --quiet --yes --prefix $(LLAMA_CPP) --channel conda-forge 'llama.cpp=9222=cpu*'

# newer.a has the few functions that the libstdc++ of such a system lacks. The compiler's specs
# would write its own folder into our library.
CONDA_SYSTEM := linux-$(subst x86_,,$(shell uname -m))
$(TOOLCHAIN)/newer.a:
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(@D) --channel conda-forge \
		gxx_impl_$(CONDA_SYSTEM)=12 sysroot_$(CONDA_SYSTEM)=2.28
	sed -i 's/-rpath [^}]*//' $(@D)/lib/gcc/*/*/specs
	mkdir $(@D)/objects && cd $(@D)/objects && ar x ../lib/gcc/*/*/libstdc++.a && \
		ar rcs $@ functexcept.o snprintf_lite.o sstream-inst.o lt*-sstream-inst.o

# For every architecture, unless FUSEDOPS_ARCHITECTURES names some.
wheel: .venv/tools
	rm -rf dist build/lib.* build/wheel
	$(OLD_SYSTEM) $(BIN)/pip wheel --quiet --no-build-isolation --no-deps --wheel-dir build/wheel .
	PATH=$(CURDIR)/$(BIN):$$PATH auditwheel repair $(PLATFORM) --exclude libtorch_cpu.so \
		--wheel-dir dist build/wheel/*.whl
	$(BIN)/pip install --quiet --force-reinstall --no-deps dist/*.whl
	rm -f .venv/installed-* && touch $(INSTALLED)

# An install without GPU kernels, as `make test` has on a machine without a GPU. Every test file
# is imported, and the package's own tests run.
test-bare: .venv/tools
	rm -rf build/lib.* build/bare
	$(OLD_SYSTEM) FUSEDOPS_ARCHITECTURES= $(BIN)/pip install --quiet --no-build-isolation --no-deps \
		--target build/bare .
	PYTHONPATH=$(CURDIR)/build/bare $(BIN)/pytest -q -k 'test_package and (ship or info or unbuilt)'

# Each kind of kernel must compile for every architecture.
architectures: .venv/tools
	$(BIN)/python -m triton_kernels.precompile build/kinds --cache build/images --one-of-each-kind

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

# The CPU back end must compile where there is no AVX. Needs a cross compiler.
aarch64: .venv/tools
	$(BIN)/python -m triton_kernels.facts.headers build/aarch64
	for source in csrc/cpu/*.cpp csrc/cpu/simd/*.cpp; do \
		aarch64-linux-gnu-g++ -std=c++20 -O1 -Wall -Werror -Wno-psabi -DFUSEDOPS_ISA=portable -Icsrc \
			-Ibuild/aarch64 -isystem .venv/lib/python*/site-packages/torch/include -c $$source -o /dev/null || exit; \
	done

# The CPU tests on a library built with AddressSanitizer and UBSan. Tests that start a compiler or
# measure memory are left out.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: .venv/tools
	rm -rf build/lib.* build/sanitized/site
	FUSEDOPS_BUILD_DIR=build/sanitized FUSEDOPS_ARCHITECTURES= CXXFLAGS='$(SANITIZERS) -O1 -g1' \
		LDFLAGS='$(SANITIZERS)' $(BIN)/pip install --quiet --no-build-isolation --no-deps \
		--target build/sanitized/site .
	PYTHONPATH=$(CURDIR)/build/sanitized/site ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/pytest --numprocesses=auto --dist=loadgroup --capture=sys -q $(KERNEL_TESTS) $(ARGS)

# Every GPU kernel family under NVIDIA's compute-sanitizer. Without torch's allocator, which would
# hide a stray access inside its large blocks, and with padding, or it could land in the next tensor.
memcheck: .venv/tools $(INSTALLED)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --padding 4096 --error-exitcode 1 \
		$(BIN)/pytest -q $(KERNEL_TESTS) tests/runtime/test_cuda.py \
		-k 'not (cpu or reference or random_graphs) and (test_every or not test_cuda)' $(ARGS)

# The kernels whose threads exchange data. Checking those of torch too would be far slower.
racecheck: .venv/tools $(INSTALLED)
	compute-sanitizer --tool racecheck --kernel-name 'regex=^(attend|linear|linear_batch|linear_single|route|choose_experts|truncate|pack|fused)$$' --error-exitcode 1 \
		$(BIN)/pytest -q tests/products/test_warps_values.py tests/products/test_single_values.py tests/generation/test_attend_values.py tests/formats/test_pack.py \
		tests/fuser/test_fuse_rows.py -k 'not (cpu or reference)' $(ARGS)

# A CUDA build of torch brings its own Triton. Otherwise take the one that the tiles were tuned with.
NEED_TRITON = $(BIN)/pip show --quiet triton 2>/dev/null || $(BIN)/pip install --quiet triton==3.6.0

.venv/torch: requirements-build.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' numpy -r requirements-build.txt
	if command -v nvidia-smi >/dev/null || [ $(ARCHITECTURES) != native ]; then $(NEED_TRITON); fi
	touch $@

.venv/tools: .venv/torch requirements-dev.txt
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' -r requirements-dev.txt
	$(NEED_TRITON)
	touch $@

.venv/transformers: .venv/torch
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' -c requirements-dev.txt accelerate transformers
	touch $@

.venv/installed-%: .venv/torch $(SOURCES)
	rm -rf build/lib.* .venv/installed-*
	FUSEDOPS_ARCHITECTURES=$(filter-out none,$*) $(BIN)/pip install --quiet --force-reinstall \
		--no-build-isolation --no-deps .
	touch $@
