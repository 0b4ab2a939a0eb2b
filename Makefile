PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet
# The oldest release of JAX that covan supports, and the newest, which needs Python 3.12.
OLDEST_JAX := jax==0.6.1
NEWEST_JAX := jax
NEWEST_PYTHON ?= 3.12
ON_EVERY_JAX := tests/capture tests/engine/source tests/test_track*.py tests/engine/test_random_programs.py

.PHONY: demo test test-slow test-versions lint

demo: .venv/runtime
	$(BIN)/covan trace examples/transformer.py:program -o .venv/demo.covan
	$(BIN)/covan why .venv/demo.covan transformer.py:20

test: .venv/dev
	$(BIN)/pytest -n 2 --dist loadfile

test-slow: .venv/dev
	$(BIN)/pytest -n 2 --dist loadfile -m slow

test-versions: $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-oldest
	$(INSTALL) --python .venv-oldest --editable . $(OLDEST_JAX) pytest
	.venv-oldest/bin/pytest $(ON_EVERY_JAX)
	$(BIN)/uv venv --quiet --clear --python $(NEWEST_PYTHON) .venv-newest
	$(INSTALL) --python .venv-newest --editable . $(NEWEST_JAX) pytest
	.venv-newest/bin/pytest $(ON_EVERY_JAX)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/runtime: setup.cfg pyproject.toml | $(BIN)/uv
	$(INSTALL) --python .venv --compile-bytecode --editable .
	touch $@

.venv/dev: setup.cfg pyproject.toml | $(BIN)/uv
	$(INSTALL) --python .venv --compile-bytecode --editable '.[dev,gpu]'
	touch $@ .venv/runtime
