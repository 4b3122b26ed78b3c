PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
GENERATED := millpond_core/proto

.PHONY: train test test-learning test-faults test-deploy test-compose chaos soak
.PHONY: lint proto check-proto learning bench

train: .venv/.base
	$(BIN)/millpond train cartpole --until-return 475

test: .venv/.dev
	$(BIN)/pytest -q -n 2 -m "not learning"

test-learning: .venv/.dev
	$(BIN)/pytest -q -n 2 -m learning

test-faults: .venv/.dev
	$(BIN)/pytest -q -n 2 tests/faults

# Needs iproute2, and root for its network namespaces.
chaos: .venv/.dev
	$(BIN)/pytest -q -s tests/long/test_chaos.py

soak: .venv/.dev
	$(BIN)/pytest -q -s tests/long/test_soak.py

# Needs promtool, kustomize and iproute2, and root for its network namespaces.
test-deploy: .venv/.dev
	$(BIN)/pytest -q tests/deploy --ignore tests/deploy/test_compose.py

# Needs a Docker engine with Compose.
test-compose: .venv/.dev
	$(BIN)/pytest -q tests/deploy/test_compose.py

lint: .venv/.dev check-proto
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

learning: .venv/.dev examples/gallery/gallery.so
	$(BIN)/python benchmarks/learning.py
	$(BIN)/python benchmarks/world_model.py

# The peers need Python 3.11 and 7 GB, and Reverb needs iproute2.
bench: .venv/.dev .venv-reverb/.peer .venv-torchrl/.peer benchmarks/n_body.so
	$(BIN)/python benchmarks/speed/compare.py --device $(DEVICE) $(if $(CHART),--chart $(CHART))
	$(BIN)/python benchmarks/speed/scaling.py --device $(DEVICE)
	$(BIN)/python benchmarks/runners.py
	$(BIN)/python benchmarks/actor_scaling.py

# The include path is mapped so that the generated modules import each other from inside core.
protoc = .venv-proto/bin/python -m grpc_tools.protoc -I$(GENERATED)=proto/millpond/v1 \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) proto/millpond/v1/*.proto

proto: .venv-proto/.done
	$(call protoc,core)

check-proto: .venv-proto/.done
	@fresh=$$(mktemp -d) && trap 'rm -rf $$fresh' EXIT && $(call protoc,$$fresh) && \
	diff -r -x __init__.py -x __pycache__ $$fresh/$(GENERATED) core/$(GENERATED) || \
	{ echo "The generated code is stale: run 'make proto'."; exit 1; }

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev,envpool,tensorboard]'
	@touch $@ .venv/.base

# The generator needs an older protobuf than the one we run with, so it lives apart.
.venv-proto/.done: proto/requirements.txt
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/python -m pip install --quiet --requirement $<
	@touch $@

.venv-%/.peer: benchmarks/speed/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	@touch $@

%.so: %.c actor/millpond_actor/include/millpond.h
	$(CC) -O2 -Wall -Wextra -shared -fPIC -Iactor/millpond_actor/include $< -o $@ -lm
