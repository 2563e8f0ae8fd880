VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
WORKSPACE = hoplite-workspace
UV := .tools/bin/uv
BIN := .venv/bin
TEST_WORKERS ?= 2
PYTEST := $(BIN)/pytest --numprocesses=$(TEST_WORKERS)

.PHONY: run test test-all drills lint docs install pins peers

run: install
	$(BIN)/hoplite run digits --workspace "$(WORKSPACE)"
	$(BIN)/hoplite predict digits "$(WORKSPACE)"/samples/digits/*.png --workspace "$(WORKSPACE)"

test: install
	$(PYTEST) -m unit tests/unit

# Adds the real services and the end-to-end runs.
test-all: test
	$(PYTEST) -m "not unit"

# Slow. They need root, SeaweedFS, PostgreSQL, Chromium and iproute2.
drills: install
	$(BIN)/pytest tests/drills

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Regenerates docs/cli.md, docs/configuration.md and docs/python-api.md.
docs: install
	$(BIN)/python -m scripts.generate_reference

install: .venv/installed

# The other attack libraries, for the benchmarks only.
peers: install
	$(UV) pip install --quiet --python .venv --no-deps --requirement benchmarks/peers.txt

# Rewrites requirements.txt after a change to pyproject.toml. Versions already pinned there stay.
pins: $(UV)
	$(UV) pip compile --quiet --universal --python-version $(VERSION) --all-extras --no-header --no-annotate \
		pyproject.toml --output-file requirements.txt

$(UV): .python-version
	@$(PYTHON) -V | grep -qF 'Python $(VERSION).' || { echo 'Hoplite needs Python $(VERSION): install it, or give its path with make PYTHON=...'; exit 1; }
	rm -rf .tools .venv
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv==0.14.0

# Bytecode is compiled now: otherwise every first import of the big libraries takes several times longer.
.venv/installed: pyproject.toml requirements.txt $(UV)
	$(UV) venv --quiet --allow-existing --python .tools/bin/python .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --requirement requirements.txt --editable .
	touch $@
