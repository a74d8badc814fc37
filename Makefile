PYTHON ?= python3
BIN := .venv/bin
# Without cached bytecode, every process of a test would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
NATIVE_SOURCES := CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.*)
NATIVE_TESTS := tests/backends/cpu tests/distributed/test_damaged_messages.py tests/engine/test_scanning_sampler.py \
	$(patsubst %,tests/backends/test_%.py,attention_variants convolution experts recurrence row_operations) \
	$(patsubst %,tests/distributed/collectives/test_%.py,network shared_memory) tests/models/test_unmerged_adapters.py

.PHONY: demo test-quick test test-all test-neon test-asan lint docs install

demo: install
	$(BIN)/shardwise generate HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" --tp 2 --max-tokens 48

test-quick: install
	$(PYTEST) --tier quick

test: install
	$(PYTEST) --slice "$$(git rev-parse HEAD 2>/dev/null)"

test-all: install
	$(PYTEST) --tier all

# Needs Debian's cmake, g++-aarch64-linux-gnu and qemu-user.
test-neon:
	cmake -S . -B build/neon -DSHARDWISE_MODULE=OFF -DCMAKE_BUILD_TYPE=Release -DCMAKE_EXE_LINKER_FLAGS=-static \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	cmake --build build/neon --target compare_kernels --parallel 2
	qemu-aarch64 -cpu max build/neon/compare_kernels

# Needs cmake and GCC. The native tests run on a copy of the package that has the sanitized module.
test-asan: install
	$(BIN)/pip install --quiet nanobind
	cmake -S . -B build/asan -DCMAKE_CXX_FLAGS="-Og -fsanitize=address -fno-sanitize-address-use-after-scope" \
		-DCMAKE_BUILD_TYPE=None \
		-DPython_EXECUTABLE=$(abspath $(BIN)/python) -Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir)
	cmake --build build/asan --target compare_kernels _native --parallel 2
	build/asan/compare_kernels
	cp -r src/shardwise build/asan && cp build/asan/_native*.so build/asan/shardwise
	echo 'import sys; sys.meta_path[:] = [each for each in sys.meta_path if "shardwise" not in repr(each)]' \
		> build/asan/sitecustomize.py
	PYTHONPATH=$(abspath build/asan) ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" sh -ec \
		'$(BIN)/python -c "import shardwise._native as module; assert \"asan\" in module.__file__"; \
		$(BIN)/pytest $(NATIVE_TESTS)'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build --strict

install: .venv/installed

.venv/installed: pyproject.toml $(NATIVE_SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	SHARDWISE_REQUIRE_NATIVE=1 $(BIN)/pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@
