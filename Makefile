NEWEST_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(if $(shell $(NEWEST_PYTHON) --version 2>/dev/null),$(NEWEST_PYTHON),python3)
# The variable lets pyenv look past .python-version.
OLDEST_PYTHON := PYENV_VERSION=3.11 python3.11
BIN := .venv/bin
# TF-Agents' own pins break Jupyter, so no installer may resolve them.
TF_AGENTS := --no-deps tf-agents==0.19.0
OLDEST := tensorflow==2.15.1 numpy==1.26.4
# `make UV=path/to/uv` installs with uv in place of pip.
UV :=
install_into = $(if $(UV),$(UV) pip install --python $(1),$(1)/bin/pip install) --quiet

.PHONY: demo quick oldest test lint docs tutorials bench soak reference box2d

demo: .venv/demo-ready
	$(BIN)/python examples/demo.py

quick: .venv/dev-ready
	$(BIN)/python -m pytest -n 2 -m "not slow"

oldest: .venvs/oldest/ready
	.venvs/oldest/bin/python -m pytest -n 2 -m "not slow"

test: .venv/dev-ready reference box2d
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

# mypy cannot follow package_dir, so it checks a built copy.
lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lib build/typed
	$(BIN)/pip install --quiet --no-deps --target build/typed .
	cd build/typed && for system in linux darwin win32; do \
		../../$(BIN)/mypy --strict --platform $$system --config-file ../../pyproject.toml -p trajectory_tools || exit; \
	done

# Every page is read afresh, so that no warning is hidden by an earlier build.
docs: .venv/dev-ready
	rm -rf build/site
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env -c docs -d build/doctrees . build/site

tutorials: .venv/dev-ready
	$(BIN)/python notebooks/refresh.py

bench: .venv/dev-ready .venvs/reference/ready
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.robots
	$(BIN)/python -m benchmarks.many_rows
	$(BIN)/python -m benchmarks.compression
	$(BIN)/python -m benchmarks.wide
	$(BIN)/python -m benchmarks.wide_sources
	$(BIN)/python -m benchmarks.scaling

soak: .venv/dev-ready
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.peaks

.venv/%-ready: setup.cfg
	test -d .venv || $(PYTHON) -m venv .venv
	$(call install_into,.venv) --editable '.[$*]'
	$(call install_into,.venv) $(TF_AGENTS)
	touch $@

# Without SWIG, the test that needs Box2D is skipped.
box2d: $(if $(shell command -v swig),.venv/box2d-ready)
.venv/box2d-ready: .venv/dev-ready

# Without Python 3.11, the test that needs this environment is skipped.
reference: $(if $(shell $(OLDEST_PYTHON) --version 2>/dev/null),.venvs/reference/ready)

# TF-Agents with its own pins: the reference for file compatibility, and the home of Reverb.
.venvs/reference/ready:
	$(OLDEST_PYTHON) -m venv .venvs/reference
	$(call install_into,.venvs/reference) tensorflow==2.15.1 'tf-agents[reverb]==0.19.0'
	touch $@

# The oldest TensorFlow and NumPy that are supported, with TF-Agents at its own pins.
.venvs/oldest/ready: setup.cfg
	test -d .venvs/oldest || $(OLDEST_PYTHON) -m venv .venvs/oldest
	$(call install_into,.venvs/oldest) $(OLDEST) tf-agents==0.19.0
	$(call install_into,.venvs/oldest) $(OLDEST) --editable '.[test]'
	touch $@
