PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n logical --maxprocesses 4 --dist loadgroup

.PHONY: demo test test-slow test-all lint docs bench

demo: .venv/.core
	$(BIN)/python -m jaxsel

test: .venv/.test
	$(PYTEST) -m "not slow and not exhaustive" $(ARGS)

test-slow: .venv/.test
	$(PYTEST) -m "slow and not exhaustive" $(ARGS)

test-all: .venv/.test
	$(PYTEST) $(ARGS)

lint: .venv-lint/.done
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/mypy

docs: .venv/.docs
	rm -rf build/site docs/reference/generated
	$(BIN)/python -m sphinx --quiet --fail-on-warning --conf-dir docs --doctree-dir build/doctrees --fresh-env . build/site
	cp build/site/README.html build/site/index.html

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.%: .venv/.core
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@

# Apart from the tests, which get the newest NumPy.
.venv-lint/.done: pyproject.toml
	$(PYTHON) -m venv .venv-lint
	.venv-lint/bin/python -m pip install -q --no-compile -e ".[lint]"
	touch $@
