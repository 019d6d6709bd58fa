# Every target installs what it needs into $(VENV), at the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
PINS ?= constraints.txt
PYTEST_ARGS ?= -n 2 --dist worksteal
BIN := $(abspath $(VENV))/bin
INSTALL := "$(BIN)/python" -m pip install --no-compile --disable-pip-version-check --constraint "$(PINS)" --editable
export PATH := $(BIN):$(PATH)
# The install compiles nothing, so modules have to be cached as they are imported.
unexport PYTHONDONTWRITEBYTECODE

CORE := $(wildcard service/coldrank/native/src/*) service/coldrank/native/build.py

.PHONY: help install demo test test-all test-lowest lint pins
help:
	@echo "make install      install coldrank into $(VENV), for training and serving"
	@echo "make demo         simulate a log, train both models, serve them and load-test them"
	@echo "make test         run all but the slow tests (PYTEST_ARGS='-k name' picks some)"
	@echo "make test-all     run every test"
	@echo "make test-lowest  run the tests of \`make test\` on the lowest versions that pyproject.toml allows"
	@echo "make lint         ruff, mypy and import-linter"
	@echo "make pins         write constraints.txt anew, after a change to the dependencies"

install: $(VENV)/.demo $(VENV)/.core

demo: install
	"$(BIN)/coldrank" demo $(DEMO_ARGS)

test: $(VENV)/.dev $(VENV)/.core
	"$(BIN)/pytest" -m "not slow" $(PYTEST_ARGS)

test-all: $(VENV)/.dev $(VENV)/.core
	"$(BIN)/pytest" $(PYTEST_ARGS)

test-lowest:
	mkdir -p "$(VENV)-lowest"
	$(PYTHON) .ci/lowest.py > "$(VENV)-lowest/lowest.txt"
	$(MAKE) test VENV="$(VENV)-lowest" PINS="$(VENV)-lowest/lowest.txt"

lint: $(VENV)/.dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" --strict
	"$(BIN)/lint-imports"

pins: | $(VENV)/pyvenv.cfg
	"$(BIN)/python" .ci/pins.py

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "coldrank needs Python 3.11 or later; try make PYTHON=python3.11")'
	$(PYTHON) -m venv "$(VENV)" || { rm -f "$@"; exit 1; }

# An install builds the scoring core. This builds it again after its sources change, with zig if there is no compiler.
$(VENV)/.core: $(CORE) | $(VENV)/pyvenv.cfg
	"$(BIN)/python" -c 'import runpy, sys; sys.exit(not runpy.run_path("$(lastword $(CORE))")["library_path"]().exists())' \
		|| "$(BIN)/python" $(lastword $(CORE)) \
		|| { "$(BIN)/python" -m pip install ziglang && "$(BIN)/python" $(lastword $(CORE)); } \
		|| echo "The native engine was not built, so a CPU will score on ONNX Runtime."
	touch "$@"

$(VENV)/.demo: pyproject.toml $(PINS) | $(VENV)/pyvenv.cfg
	$(INSTALL) ".[train,load]"
	touch "$@"

$(VENV)/.dev: pyproject.toml $(PINS) | $(VENV)/pyvenv.cfg
	$(INSTALL) ".[train,load,cluster,kafka,dev]"
	touch "$@" "$(VENV)/.demo"
