PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOCK := requirements-dev.lock
# uv finds or downloads the Python in .python-version. Any python3 can install uv itself.
UV_DIRECTORY := $(CURDIR)/.venv-uv
UV := $(UV_DIRECTORY)/bin/uv
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --constraint $(LOCK)

.PHONY: setup demo fleet-demo test lint lock

# Outside the checkout, because pyenv's python3 fails in it until that Python is installed.
$(UV):
	cd / && { $(PYTHON) -m pip install --quiet --target $(UV_DIRECTORY) uv || \
	  { $(PYTHON) -m venv $(UV_DIRECTORY) && $(UV_DIRECTORY)/bin/pip install --quiet uv; }; }

$(VENV)/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed --python $$(cat .python-version) $(VENV)

$(VENV)/.base: setup.cfg $(LOCK) $(VENV)/pyvenv.cfg | $(UV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.full: setup.cfg $(LOCK) $(VENV)/pyvenv.cfg | $(UV)
	$(INSTALL) --editable '.[train,lab,ray,dev]'
	touch $@ $(VENV)/.base

setup: $(VENV)/.full

demo: $(VENV)/.base
	$(BIN)/edge-agent demo

fleet-demo: setup
	$(BIN)/edge-lab fleet-demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=tools $(BIN)/lint-imports

# Pins the latest release of each library.
lock: | $(UV)
	$(UV) pip compile --quiet setup.cfg --all-extras --universal --upgrade --no-annotate \
	  --python-version $$(cat .python-version) --custom-compile-command 'make lock' -o $(LOCK)
