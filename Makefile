# Each target does its own set-up: a virtual environment in .venv, and nats-server if no fit one is installed.

PYTHON ?= python3
VENV ?= .venv
# A file's tests stay on one worker, so that the cluster which they share starts once.
PYTEST_FLAGS ?= -n 4 --dist loadfile
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-kills test-install test-torch test-tools test-slurm-clients test-vm lint setup clean

demo: setup
	$(BIN)/bidwire demo

test: setup
	@scripts/get-old-nats-server $(VENV)
	$(BIN)/pytest $(PYTEST_FLAGS)

# Variants that each start a cluster of their own, which CI leaves out.
test-slow: setup
	@scripts/get-old-nats-server $(VENV)
	$(BIN)/pytest $(PYTEST_FLAGS) -m slow

# CI runs a sample of these.
test-kills: setup
	CHECKPOINT_KILLS=200 $(BIN)/pytest tests/e2e/test_torn_checkpoints.py
	CHECKPOINT_KILLS=200 $(BIN)/pytest -m slow tests/e2e/test_across_nodes_variants.py -k tears

# Installs a wheel, and the last commit from a git URL, each into a new environment.
test-install: setup
	TEST_INSTALL=1 $(BIN)/pytest --timeout=600 tests/e2e/test_install.py

# The training examples with PyTorch, and Lightning and JAX across nodes. CI runs the examples without.
test-torch: setup
	TRAIN_WITH_TORCH=1 $(BIN)/pytest --timeout=0 --capture=no tests/e2e/test_training_example.py
	$(BIN)/uv venv --quiet --allow-existing $(VENV)/frameworks
	$(BIN)/uv pip install --quiet --python $(VENV)/frameworks -r examples/across-nodes/requirements.txt lightning jax
	FRAMEWORKS_VENV=$(abspath $(VENV))/frameworks $(BIN)/pytest --timeout=0 tests/e2e/test_across_nodes_example.py

# Jupyter through `forward`. With tmux, vim and sshd installed, also those in `shell` and through `forward --stdio`.
test-tools: setup
	$(BIN)/uv venv --quiet --allow-existing $(VENV)/jupyter
	$(BIN)/uv pip install --quiet --python $(VENV)/jupyter jupyter-server ipykernel websocket-client
	JUPYTER_PYTHON=$(abspath $(VENV))/jupyter/bin/python $(BIN)/pytest -m slow tests/e2e/test_real_tools.py

# Hydra, dask-jobqueue and Snakemake on Slurm's commands. Snakemake polls for minutes. CI runs submitit.
test-slurm-clients: setup
	$(BIN)/uv venv --quiet --allow-existing $(VENV)/slurm-clients
	$(BIN)/uv pip install --quiet --python $(VENV)/slurm-clients \
		hydra-submitit-launcher dask-jobqueue snakemake snakemake-executor-plugin-slurm
	SLURM_CLIENTS_PYTHON=$(abspath $(VENV))/slurm-clients/bin/python $(BIN)/pytest -m slow tests/e2e/test_slurm_clients.py

# Outside CI. `make test-vm CHECK=power` runs the checks with that word in their name.
test-vm: $(VENV)/.installed
	$(BIN)/pytest tests/vm --timeout=0 --verbose --durations=0 -k "$(CHECK)"

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# An editable install has no bytecode, and under PYTHONDONTWRITEBYTECODE every command would compile afresh.
setup: $(VENV)/.installed
	@scripts/get-nats-server $(VENV)
	@$(BIN)/python -m compileall -q bidwire compute_node requester shared

clean:
	rm -rf $(VENV) build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache .import_linter_cache

$(VENV)/.installed: pyproject.toml
	@scripts/make-venv $(PYTHON) $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[dev]"
	@touch $@
