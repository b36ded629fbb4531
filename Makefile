# Every target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
CUDA ?= 12

.PHONY: install demo test test-all lint docs bench bench-all stress gpu-check wheel-check clean

install: $(VENV)/has-netapix
	@echo "Installed. To use the netapix command: source $(BIN)/activate"

demo: $(VENV)/has-netapix
	$(BIN)/netapix demo

test: $(VENV)/has-test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# Also the tests that need PyTorch, ONNX Runtime, MPI and NVRTC, which `test` skips where they are missing.
test-all: export NETAPIX_LONG = 1
test-all: $(VENV)/has-peers $(VENV)/has-test-extras test

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m tests.import_direction

docs: $(VENV)/has-test
	$(BIN)/python -m docs.generate

bench: $(VENV)/has-peers
	$(BIN)/python -m benchmarks steps

bench-all: $(VENV)/has-peers $(VENV)/has-test-extras
	$(BIN)/python -m benchmarks steadiness steps threads evenness inference bf16 eager memory start init data ranks server

stress: $(VENV)/has-test $(VENV)/has-onnx
	$(BIN)/python -m tests.stress sweep
	$(BIN)/python -m tests.stress fuzz
	$(BIN)/python -m tests.stress kills

gpu-check: $(VENV)/has-test $(VENV)/has-cuda$(CUDA)
	$(BIN)/pip install --quiet torch
	NETAPIX_GPU=1 $(BIN)/pytest tests/backends/test_gpu.py
	$(BIN)/python -m benchmarks gpu

wheel-check:
	$(PYTHON) tests/installation.py

clean:
	rm -rf $(VENV) build dist *.egg-info

$(VENV)/has-netapix: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/has-%: $(VENV)/has-netapix
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
