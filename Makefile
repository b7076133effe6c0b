VERSION := $(shell cat .python-version)
BIN := .venv/bin
LOCK := requirements.lock
# uv finds or downloads the right Python. Where it isn't installed, it gets an environment of its own.
UV := $(or $(shell command -v uv),.venv-uv/bin/uv)

.PHONY: install lock demo reproduce peers bench test test-gpu test-serving lint

install: .venv/installed

.venv-uv/bin/uv:
	python3 -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

# A .venv that another Python made is built again.
ifeq ($(filter $(VERSION).%,$(shell $(BIN)/python --version 2>/dev/null)),)
.PHONY: .venv/pyvenv.cfg
endif
.venv/pyvenv.cfg: | $(UV)
	$(UV) venv --quiet --clear --seed --python $(VERSION) .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml $(LOCK) | $(UV)
	$(UV) pip install --quiet --python .venv --compile-bytecode \
		--constraints $(LOCK) --build-constraints $(LOCK) --editable ".[dev]"
	touch $@

# Moves every library to the latest release that pyproject.toml allows.
lock: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --python-version $(VERSION) --extra dev --no-annotate \
		--custom-compile-command "make lock" --output-file $(LOCK) pyproject.toml

demo: install
	$(BIN)/swat-tf train --data fashion-mnist-sample --epsilon 0.1 --epochs 12 --output saved_models/demo

# For example: make reproduce ARGS="--preset swat-paper-svhn --budget full"
reproduce: install
	$(BIN)/python -m studies.swat_paper $(ARGS)
	$(BIN)/python -m studies.sat_poster $(ARGS)
	$(BIN)/python -m studies.distance_times $(ARGS)

peers: .venv-peers/installed

.venv-peers/installed: benchmarks/requirements.txt | $(UV)
	$(UV) venv --quiet --clear --python $(VERSION) .venv-peers
	$(UV) pip install --quiet --python .venv-peers --compile-bytecode --requirements $<
	touch $@

# BENCH_DATA, BENCH_PEERS and BENCH_ROUNDS change the defaults: see docs/performance.md.
bench: install $(if $(BENCH_PEERS),,peers)
	@$(BIN)/python benchmarks/recipe.py && echo
	@$(BIN)/python benchmarks/training.py && echo
	@$(BIN)/python benchmarks/evaluation.py && echo
	@$(BIN)/python benchmarks/real_networks.py && echo
	@$(BIN)/python benchmarks/features.py

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Needs a GPU, and TensorFlow's CUDA libraries: pip install ".[cuda]" into .venv.
test-gpu: install
	DEVICE=$(DEVICE) $(BIN)/pytest checks/test_gpu.py

# It needs tensorflow_model_server, on the PATH or named by TENSORFLOW_MODEL_SERVER.
test-serving: install
	$(BIN)/pytest checks/test_real_server.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
