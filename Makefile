PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?=
TRAIN_ARGS ?=
VLLM ?= 0.36.0
VLLM_VENV ?= build/vllm-$(VLLM)

# Without a GPU, ask for one fixed release, so that a CPU wheel of it wins wherever pip is offered one.
TORCH ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),torch,torch==2.13.0)

BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo train setup test test-gpu test-vllm sanitize lint format

demo: $(READY)
	$(BIN)/python examples/quickstart.py

# A new run takes a folder of its own once the default one has a checkpoint.
train: TAKEN = $(if $(filter --resume --overwrite --out%,$(TRAIN_ARGS)),,$(wildcard build/train/checkpoint.pt))
train: $(READY)
	$(BIN)/python examples/train_moe.py $(if $(TAKEN),--out build/train-$(shell date +%Y%m%d-%H%M%S)) $(TRAIN_ARGS)

setup: $(READY)

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m "not gpu" -n auto --maxprocesses 8 --dist loadfile $(PYTEST_ARGS)

test-gpu: $(READY)
	@$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch sees no GPU.')"
	$(BIN)/python -m pytest -m gpu $(PYTEST_ARGS)

# vLLM pins its own torch, so each release gets an environment, of about 10 GB. Tests that need a GPU skip without one.
test-vllm: $(VLLM_VENV)/.ready
	OMP_NUM_THREADS=1 $(VLLM_VENV)/bin/python -m pytest tests/vllm -m "not gpu" $(PYTEST_ARGS)
	$(VLLM_VENV)/bin/python -m pytest tests/vllm -m gpu

sanitize: $(READY)
	for tool in memcheck racecheck; do \
		PYTHONPATH=tests/support:tests/experts PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			--kernel-name kns=moe_gate $(BIN)/python tests/sanitize.py || exit; \
	done

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(VLLM_VENV)/.ready: pyproject.toml
	test -x $(VLLM_VENV)/bin/pip || $(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install --quiet "vllm==$(VLLM)" pytest hypothesis --editable .
	touch $@

$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	@# Only where the machine has no usable nvcc, take PyPI's: that of torch's CUDA, or else the tested one.
	$(BIN)/python -c "from moe_gate.jit.trial import find_nvcc; find_nvcc('sm_90a')" 2>/dev/null \
		|| [ "$$(uname)" != Linux ] || $(BIN)/pip install --quiet --editable ".[cuda]" \
			$$($(BIN)/pip show --quiet cuda-toolkit 2>/dev/null || echo "cuda-toolkit==13.0.*")
	touch $@
