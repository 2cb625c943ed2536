PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
UV := scripts/uv
# Every Ray worker imports torch, which takes several times as long without bytecode.
INSTALL := $(UV) pip install --quiet --python .venv --compile-bytecode --constraints constraints.txt
MODELS := sentence-transformers/all-MiniLM-L6-v2 google-bert/bert-base-uncased FacebookAI/roberta-base \
	distilbert/distilbert-base-uncased answerdotai/ModernBERT-base

.PHONY: demo test test-all test-gpu lint install models constraints

demo: .venv/.product
	$(BIN)/mcbert run demo

test: install
	$(BIN)/pytest -m "not slow"

test-all: install
	$(BIN)/pytest

# With `PYTEST='python -m pytest'`, it runs in an environment that is already installed.
PYTEST ?= $(BIN)/pytest
test-gpu: $(if $(filter file,$(origin PYTEST)),install)
	OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=2 $(PYTEST) -m gpu --numprocesses auto --maxprocesses 12 \
		$(shell grep -rl 'pytest.mark.gpu' tests --include '*.py' | sort)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.tools

# Tests that need one of these skip without it.
models: install
	for model in $(MODELS); do \
		$(BIN)/hf download --quiet $$model --include config.json --include model.safetensors \
			--include 'tokenizer*.json' --include special_tokens_map.json || echo "$$model is out of reach"; \
	done

# Pins the latest release of every library, for all platforms and from the oldest supported Python up.
constraints:
	$(UV) pip compile --quiet pyproject.toml --all-extras --universal --python-version 3.12 --upgrade \
		--no-annotate --custom-compile-command 'make constraints' --output-file constraints.txt

# An environment whose interpreter is missing or has another version is replaced.
VENV_VERSION := $(shell $(BIN)/python -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2> /dev/null)
ifneq ($(VENV_VERSION),$(PYTHON_VERSION))
.PHONY: .venv/pyvenv.cfg
endif

.venv/pyvenv.cfg:
	$(UV) venv --clear --no-project --python $(PYTHON_VERSION) .venv

.venv/.product: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(INSTALL) --editable .
	touch $@

.venv/.tools: .venv/.product
	$(INSTALL) --editable '.[dev]'
	touch $@
