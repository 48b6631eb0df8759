PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# A command to put before everything that starts Ray, such as one that cuts off the network.
RUN ?=
# For `test-ray` and `test-python`: the oldest versions that the package declares.
RAY ?= 2.55.0
WITH ?= python3.10,torch==2.6.0
# For `bench` and `soak`.
ARGS ?=

.PHONY: demo check bench soak install
.PHONY: test test-fast test-slow test-examples test-installs test-ray test-python
.PHONY: test-ecosystem test-floors test-hosts test-gpu bytecode

demo: $(VENV)/.demo
	$(RUN) $(BIN)/python examples/tune_digits.py

test: $(VENV)/.model
	$(RUN) $(BIN)/pytest -m "not slow"

test-slow: $(VENV)/.model
	$(RUN) $(BIN)/pytest -m slow

test-fast: install
	$(RUN) $(BIN)/pytest -m "not cluster and not slow"

test-ecosystem: $(VENV)/.ecosystem
	$(RUN) $(BIN)/pytest -rs tests/ecosystem

test-hosts: install
	$(RUN) $(BIN)/pytest -rs tests/hosts

test-gpu: install
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit( \
		f'No test ran: torch {torch.__version__} sees no CUDA device.')"
	$(RUN) $(BIN)/pytest -rs -m gpu

test-floors: $(VENV)/.model
	$(BIN)/python tests/environments.py floors $(RUN)

test-examples: $(VENV)/.model
	$(BIN)/python tests/environments.py examples $(RUN)

test-installs: install
	$(BIN)/python tests/environments.py installs $(RUN)

test-python: install
	$(BIN)/python tests/environments.py $(WITH) $(RUN)

test-ray: install
	$(BIN)/python tests/environments.py ray==$(RAY) $(RUN)

check: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/.model
	$(RUN) $(BIN)/python -m benchmarks $(ARGS)

soak: install
	$(RUN) $(BIN)/python -m benchmarks.soak $(ARGS)

install: $(VENV)/.dev

# pip compiles what it installs, but not an editable package. Where Python may not write bytecode,
# each of Ray's processes would compile ours anew.
demo test test-slow test-examples test-hosts test-ray bench soak: bytecode
bytecode: | $(BIN)/pip
	$(BIN)/python -m compileall -q ray_syncval

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[examples]'
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	touch $@

$(VENV)/.ecosystem: $(wildcard tests/ecosystem/requirements*.txt) $(VENV)/.dev
	$(PIP) --requirement tests/ecosystem/requirements.txt
	$(PIP) --no-deps --requirement tests/ecosystem/requirements-no-deps.txt
	touch $@

$(VENV)/.model: $(VENV)/.dev
	$(BIN)/hf download distilbert/distilgpt2 config.json model.safetensors tokenizer.json \
		tokenizer_config.json generation_config.json vocab.json merges.txt
	$(BIN)/hf download sentence-transformers/all-MiniLM-L6-v2 config.json model.safetensors \
		tokenizer.json tokenizer_config.json special_tokens_map.json vocab.txt
	touch $@
