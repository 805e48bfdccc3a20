PYTHON ?= python3
GRID ?= full
BIN := .venv/bin
READY := .venv/installed
OLDEST := .venv/oldest
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: install demo test test-oldest lint docs benchmark gpu

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/softprompt demo

test: $(READY)
	$(PYTEST)

# The oldest supported transformers, laid over the same environment.
$(OLDEST): $(READY)
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --target $@ \
		transformers==5.17.0 h11==0.16.0 httpcore==1.0.9 httpx==0.29.0 huggingface-hub==1.33.0

# That version's DeBERTa needs torch.jit.script, which torch no longer has.
test-oldest: $(OLDEST)
	PYTHONPATH=$(CURDIR)/$(OLDEST) $(PYTEST) -k "not deberta"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(READY)
	$(BIN)/python docs/write_api.py

benchmark: $(READY)
	$(BIN)/python benchmarks/speed.py --data $(DATA) --grid $(GRID)

# The GPU's tests and main benchmark cells. This installs nothing, and writes build/gpu/report.md.
gpu:
	$(PYTHON) benchmarks/gpu.py
