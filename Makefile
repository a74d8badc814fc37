PYTHON ?= python3
BIN := .venv/bin
NATIVE_SOURCES := CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.*)

.PHONY: demo test lint install

demo: install
	$(BIN)/shardwise generate HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" --tp 2 --max-tokens 48

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml $(NATIVE_SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	SHARDWISE_REQUIRE_NATIVE=1 $(BIN)/pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@
