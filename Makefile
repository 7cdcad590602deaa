PYTHON ?= python3
BIN := .venv/bin
# TF-Agents' own pins break Jupyter, so no installer may resolve them.
TF_AGENTS := --no-deps tf-agents==0.19.0

.PHONY: demo test lint bench soak

demo: .venv/demo-ready
	$(BIN)/python examples/demo.py

test: .venv/dev-ready .venvs/reference/ready
	$(BIN)/python -m pytest -n 2 --dist loadfile

# mypy cannot follow package_dir, so it checks a built copy.
lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lib build/typed
	$(BIN)/pip install --quiet --no-deps --target build/typed .
	cd build/typed && ../../$(BIN)/mypy --strict --config-file ../../pyproject.toml -p trajectory_tools

bench: .venv/dev-ready .venvs/reference/ready
	$(BIN)/python -m benchmarks

soak: .venv/dev-ready
	$(BIN)/python -m benchmarks.soak

.venv/%-ready: setup.cfg
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]'
	$(BIN)/pip install --quiet $(TF_AGENTS)
	touch $@

# TF-Agents with its own pins: the reference for file compatibility, and the home of Reverb.
.venvs/reference/ready:
	python3.11 -m venv .venvs/reference
	.venvs/reference/bin/pip install --quiet --no-compile tensorflow==2.15.1 'tf-agents[reverb]==0.19.0'
	touch $@
