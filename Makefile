PYTHON ?= python3
BIN := .venv/bin
# TF-Agents' own pins break Jupyter, so no installer may resolve them.
TF_AGENTS := --no-deps tf-agents==0.19.0
OLDEST := tensorflow==2.15.1 numpy==1.26.4
# `make UV=path/to/uv` installs with uv in place of pip.
UV :=
install_into = $(if $(UV),$(UV) pip install --python $(1),$(1)/bin/pip install) --quiet

.PHONY: demo quick oldest newest test lint docs tutorials bench soak reference

demo: .venv/demo-ready
	$(BIN)/python examples/demo.py

quick: .venv/dev-ready
	$(BIN)/python -m pytest -n 2 -m "not slow"

oldest: .venvs/oldest/ready
	.venvs/oldest/bin/python -m pytest -n 2 -m "not slow"

newest: .venvs/newest/ready
	.venvs/newest/bin/python -m pytest -n 2 -m "not slow"

test: .venv/dev-ready reference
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

# Without Python 3.11, the test that needs this environment is skipped.
reference: $(if $(shell python3.11 --version 2>/dev/null),.venvs/reference/ready)

# TF-Agents with its own pins: the reference for file compatibility, and the home of Reverb.
.venvs/reference/ready:
	python3.11 -m venv .venvs/reference
	$(call install_into,.venvs/reference) tensorflow==2.15.1 'tf-agents[reverb]==0.19.0'
	touch $@

# The oldest TensorFlow and NumPy that are supported, with TF-Agents at its own pins.
.venvs/oldest/ready: setup.cfg
	test -d .venvs/oldest || python3.11 -m venv .venvs/oldest
	$(call install_into,.venvs/oldest) $(OLDEST) tf-agents==0.19.0
	$(call install_into,.venvs/oldest) $(OLDEST) --editable '.[test]'
	touch $@

# The newest Python that is supported, on which nothing is held back for the sake of old installs.
.venvs/newest/ready: setup.cfg
	test -d .venvs/newest || PYENV_VERSION=3.13 python3.13 -m venv .venvs/newest
	$(call install_into,.venvs/newest) --editable '.[agents,test]'
	$(call install_into,.venvs/newest) $(TF_AGENTS)
	touch $@
