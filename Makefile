PYTHON ?= python3
DEVICE ?= cpu
DEPLOY ?= tests/deploy
REPORT ?= gpu-report.md
SOURCE := $(CURDIR):$(CURDIR)/core:$(CURDIR)/replay_server:$(CURDIR)/actor:$(CURDIR)/learner
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
GENERATED := millpond_core/proto
PYTEST := $(BIN)/pytest -q
FEATURES := $(addprefix tests/,integrations docs environments games simulators workflows)
# These hold the promises of the calls that have two transports. `test` runs them in shared memory.
CALLS := $(addprefix tests/,core/test_client.py replay/test_budget.py replay/test_credit.py \
	replay/test_gaps.py replay/test_refusals.py replay/test_server.py \
	snapshots/test_batches_ahead.py windows/test_served.py)

.PHONY: train test test-features test-faults test-deploy test-pretend-gpu test-gpu chaos soak
.PHONY: lint docs proto check-proto learning bench bench-features bench-scale bench-rsl-rl

train: .venv/.base
	$(BIN)/millpond train cartpole --until-return 475

test: .venv/.dev
	$(PYTEST) -n 2 --dist worksteal -m "not learning and not compiles" --ignore tests/simulators

# Needs g++ and npm.
test-features: docs
	$(PYTEST) -n 3 --dist worksteal $(FEATURES)
	$(PYTEST) -n 2 --dist worksteal -m "learning or compiles" --ignore tests/simulators

# These tests mostly wait, so there are more workers than cores.
test-faults: .venv/.dev
	$(PYTEST) -n 3 --dist loadgroup tests/scale tests/faults
	MILLPOND_SHARED_MEMORY=false $(PYTEST) -n 2 --dist worksteal $(CALLS)

# Needs root, promtool, kustomize, iproute2, a Docker engine with Compose, and kubectl with a
# cluster. To run a part, name its file: make test-deploy DEPLOY=tests/deploy/test_compose.py
test-deploy: .venv/.dev
	$(PYTEST) -n 3 --dist loadfile $(DEPLOY)

test-pretend-gpu: .venv/.dev
	PYTHONPATH=$(CURDIR)/tests/pretend_gpu $(PYTEST) -n 2 --dist worksteal -m cuda

# Installs nothing: PYTHON must have Millpond's dependencies, pytest, and a torch that sees a GPU.
test-gpu:
	PYTHONPATH=$(SOURCE):$$PYTHONPATH $(PYTHON) benchmarks/gpu/report.py $(REPORT)

# Needs iproute2, and root for its network namespaces.
chaos: .venv/.dev
	$(PYTEST) -s tests/long/test_chaos.py

soak: .venv/.dev
	$(PYTEST) -s tests/long/test_soak.py

docs: .venv/.dev
	$(BIN)/zensical build --clean --strict

lint: .venv/.dev check-proto
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

learning: .venv/.dev examples/gallery/gallery.so
	$(BIN)/python benchmarks/learning.py
	$(BIN)/python benchmarks/beside_sb3.py
	$(BIN)/python benchmarks/self_play.py
	$(BIN)/python benchmarks/archive.py
	$(BIN)/python benchmarks/world_model.py
	$(BIN)/python benchmarks/demonstrations.py
	$(BIN)/python benchmarks/imitation.py
	$(BIN)/python examples/hindsight.py

# The peers need Python 3.11 and 7 GB, and Reverb needs iproute2.
bench: .venv/.dev .venv-reverb/.peer .venv-torchrl/.peer benchmarks/n_body.so
	$(BIN)/python benchmarks/speed/compare.py --device $(DEVICE) $(if $(CHART),--chart $(CHART))
	$(BIN)/python benchmarks/speed/scaling.py --device $(DEVICE)
	$(BIN)/python benchmarks/speed/compiling.py
	$(BIN)/python benchmarks/runners.py
	$(BIN)/python benchmarks/actor_scaling.py

bench-features: .venv/.dev
	$(BIN)/python benchmarks/features/features.py

bench-scale: .venv/.dev
	$(BIN)/python benchmarks/scale/ranks.py
	$(BIN)/python benchmarks/scale/far_learner.py
	$(BIN)/python benchmarks/scale/wide_fleet.py
	$(BIN)/python benchmarks/scale/costs.py

bench-rsl-rl: .venv/.dev .venv-mjlab/.done
	$(BIN)/python benchmarks/tensor_vectors/speed.py --rounds 1
	$(BIN)/python benchmarks/tensor_vectors/speed.py --hidden 512 256 128 --updates 8 --rounds 1
	.venv-mjlab/bin/python benchmarks/tensor_vectors/mjlab_learning.py

# mjlab needs older versions of some packages than constraints.txt has.
.venv-mjlab/.done: pyproject.toml
	$(PYTHON) -m venv .venv-mjlab
	.venv-mjlab/bin/python -m pip install --quiet torch==2.13.0 mjlab==1.6.0 --editable '.[mjlab]'
	@touch $@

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
	$(INSTALL) --editable '.[dev,envpool,minari,mlflow,onnx,optuna,pettingzoo,tensorboard,wandb]'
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
