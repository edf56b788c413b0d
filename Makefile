PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# `accelerate launch` gives a process one thread unless it is told otherwise.
THREADS ?= $(shell $(BIN)/python -c "import os; print(min(8, os.cpu_count()))")
OLDEST := .venv-oldest
GPU_TESTS_AT_ONCE ?= 2
# pip would spend minutes compiling modules that are never used. Python compiles the others when they are first imported.
INSTALLER ?= $(BIN)/python -m pip install --no-compile
export PYTHONDONTWRITEBYTECODE :=

.PHONY: install llama-cpp smoke test test-slow test-gpu test-oldest lint

install: $(INSTALLED)

$(INSTALLED): setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALLER) --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -c "import datasets, peft, data_tools.preparation.pipeline, open_llama.training.run"
	touch $@

# For the tests of `export --gguf`. It takes 1 GB.
llama-cpp:
	test -x .llama.cpp/bin/llama-server || micromamba create --quiet --yes --prefix "$(CURDIR)/.llama.cpp" \
		--override-channels --channel conda-forge "llama.cpp=9222=cpu*"

smoke: install
	$(BIN)/accelerate launch --config_file accelerate_configs/single_device.yaml \
		--num_cpu_threads_per_process $(THREADS) recipes/pretrain.py

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not slow"

test-slow: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m slow

# `make test-gpu VENV=` installs nothing, and uses the packages that $(PYTHON) has, as in Colab or a container.
test-gpu: $(if $(VENV),install)
	$(if $(VENV),$(BIN)/python,$(PYTHON)) -m pytest tests/model tests/training tests/evaluation --cuda --numprocesses $(GPU_TESTS_AT_ONCE)

# The lowest version of each dependency that setup.py allows, in an environment of its own. torch alone takes 5 GB.
# It is pinned, because uv would settle for a later one to suit the CUDA libraries that it has already chosen.
test-oldest:
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet uv
	grep -o 'torch>=[0-9.]*' setup.py | tr '>' = > $(OLDEST)/torch.txt
	$(OLDEST)/bin/uv pip compile --quiet --python $(OLDEST) --resolution lowest-direct setup.py -c $(OLDEST)/torch.txt \
		--extra demo --extra liger --extra nf4 --extra ray --extra tasks --extra wandb > $(OLDEST)/versions.txt
	$(OLDEST)/bin/uv pip install --python $(OLDEST) --constraint $(OLDEST)/versions.txt --editable ".[dev]"
	$(OLDEST)/bin/python -m pytest --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
