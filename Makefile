PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := install --quiet --constraint constraints.txt
PIP := $(BIN)/pip $(INSTALL)
# It sees the packages of $(VENV) and adds other people's, on which no other test may lean.
ECOSYSTEM := $(VENV)-ecosystem
# A command to put before everything that starts Ray, such as one that cuts off the network.
RUN ?=
# For `test-ray` and `test-python`: the oldest versions that the package declares.
RAY ?= 2.55.0
WITH ?= python3.10,torch==2.6.0
# For `bench` and `soak`.
ARGS ?=
# For `test-slow`, `test-ecosystem` and `test-hosts`: "cluster" or "not cluster".
ONLY ?=

.PHONY: demo check bench soak install install-ecosystem models
.PHONY: test test-fast test-cluster test-slow test-examples test-installs test-ray test-python
.PHONY: test-ecosystem test-floors test-hosts test-gpu bytecode

demo: $(VENV)/.demo
	$(RUN) $(BIN)/python examples/tune_digits.py

test: models test-fast test-cluster

test-fast: install
	$(RUN) $(BIN)/pytest -m "not cluster and not slow"

test-cluster: models
	$(RUN) $(BIN)/pytest -m "cluster and not slow"

test-slow: models
	$(RUN) $(BIN)/pytest -m "slow$(if $(ONLY), and $(ONLY))"

test-ecosystem: install-ecosystem
	$(RUN) $(ECOSYSTEM)/bin/python -m pytest -rs -m "$(ONLY)" tests/ecosystem

test-hosts: install
	$(RUN) $(BIN)/pytest -rs -m "$(ONLY)" tests/hosts

test-gpu: install
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit( \
		f'No test ran: torch {torch.__version__} sees no CUDA device.')"
	$(RUN) $(BIN)/pytest -rs -m gpu

test-floors: models
	$(BIN)/python tests/environments.py floors $(RUN)

test-examples: models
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

bench: models
	$(RUN) $(BIN)/python -m benchmarks $(ARGS)

soak: install
	$(RUN) $(BIN)/python -m benchmarks.soak $(ARGS)

install: $(VENV)/.dev
install-ecosystem: $(ECOSYSTEM)/.installed
models: $(VENV)/.model

# pip compiles what it installs, but not an editable package. Where Python may not write bytecode,
# each of Ray's processes would compile ours anew.
demo test-fast test-cluster test-slow test-examples test-hosts test-ray bench soak: bytecode
bytecode: | $(BIN)/pip
	$(BIN)/python -m compileall -q ray_syncval tests

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[examples]'
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	touch $@

SITE := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
$(ECOSYSTEM)/.installed: $(wildcard tests/ecosystem/requirements*.txt) $(VENV)/.dev
	$(BIN)/python -m venv --clear --without-pip $(ECOSYSTEM)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" \
		>"$$($(ECOSYSTEM)/bin/python $(SITE))/borrowed.pth"
	$(ECOSYSTEM)/bin/python -m pip $(INSTALL) -r tests/ecosystem/requirements.txt
	$(ECOSYSTEM)/bin/python -m pip $(INSTALL) --no-deps -r tests/ecosystem/requirements-no-deps.txt
	touch $@

$(VENV)/.model: $(VENV)/.dev
	$(BIN)/hf download distilbert/distilgpt2 config.json model.safetensors tokenizer.json \
		tokenizer_config.json generation_config.json vocab.json merges.txt
	$(BIN)/hf download sentence-transformers/all-MiniLM-L6-v2 config.json model.safetensors \
		tokenizer.json tokenizer_config.json special_tokens_map.json vocab.txt
	touch $@
