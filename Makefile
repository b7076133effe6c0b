PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo reproduce peers bench test test-oldest lint

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/swat-tf train --data fashion-mnist-sample --epsilon 0.1 --epochs 12 --output saved_models/demo

# For example: make reproduce ARGS="--preset swat-paper-svhn --budget full"
reproduce: install
	$(BIN)/python -m studies.swat_paper $(ARGS)
	$(BIN)/python -m studies.sat_poster $(ARGS)
	$(BIN)/python -m studies.distance_times $(ARGS)

peers: .venv-peers/installed

.venv-peers/installed: benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --constraint $< torch foolbox adversarial-robustness-toolbox
	.venv-peers/bin/pip install --quiet --constraint $< --no-deps pyautoattack
	touch $@

# BENCH_DATA, BENCH_PEERS and BENCH_ROUNDS change the defaults: see docs/performance.md.
bench: install $(if $(BENCH_PEERS),,peers)
	@$(BIN)/python benchmarks/training.py && echo
	@$(BIN)/python benchmarks/evaluation.py && echo
	@$(BIN)/python benchmarks/features.py

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The tests on the oldest TensorFlow and Keras that pyproject.toml declares.
OLDEST = $(shell sed -nE 's/^ *"(tensorflow|keras)>=([0-9.]+)".*/\1==\2/p' pyproject.toml)
PROCESSES ?= 2

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --editable ".[dev]" $(OLDEST)
	.venv-oldest/bin/pytest --numprocesses $(PROCESSES) --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
