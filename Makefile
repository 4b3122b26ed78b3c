PYTHON ?= python3
DEVICE ?= cpu
REPORT ?= gpu-report.md
SOURCE := $(CURDIR):$(CURDIR)/core:$(CURDIR)/replay_server:$(CURDIR)/actor:$(CURDIR)/learner
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
GENERATED := millpond_core/proto
SERVICE_TESTS := tests/core/test_client.py tests/replay tests/snapshots tests/windows/test_served.py \
	tests/windows/test_own_loops.py

.PHONY: train test test-learning test-faults test-deploy test-compose chaos soak
.PHONY: test-environments test-pretend-gpu test-gpu lint proto check-proto learning bench
.PHONY: test-workflows test-integrations test-scale test-kubernetes test-docs docs
.PHONY: test-simulators test-grpc test-compiled test-conda bench-scale bench-rsl-rl

train: .venv/.base
	$(BIN)/millpond train cartpole --until-return 475

test: .venv/.dev
	$(BIN)/pytest -q -n 2 -m "not learning and not compiles" --ignore tests/simulators

test-environments: .venv/.dev
	$(BIN)/pytest -q -n 2 tests/environments

test-simulators: .venv/.dev
	$(BIN)/pytest -q -n 2 -m "not learning" tests/simulators tests/games

# The tests of the replay service again, with nothing going through shared memory.
test-grpc: .venv/.dev
	MILLPOND_SHARED_MEMORY=false $(BIN)/pytest -q -n 2 $(SERVICE_TESTS)

test-workflows: .venv/.dev
	$(BIN)/pytest -q -n 2 tests/workflows

# It builds the light install, and puts that into a new environment.
test-integrations: .venv/.dev
	$(BIN)/pytest -q -n 2 tests/integrations

test-scale: .venv/.dev
	$(BIN)/pytest -q -n 2 tests/scale --dist loadgroup

test-docs: docs
	$(BIN)/pytest -q tests/docs

docs: .venv/.dev
	$(BIN)/zensical build --clean --strict

test-learning: .venv/.dev
	$(BIN)/pytest -q -n 2 -m learning

# Needs g++.
test-compiled: .venv/.dev
	$(BIN)/pytest -q -n 2 -m compiles tests/execution tests/learner

test-pretend-gpu: .venv/.dev
	PYTHONPATH=$(CURDIR)/tests/pretend_gpu $(BIN)/pytest -q -n 2 -m cuda

# Installs nothing: PYTHON must have Millpond's dependencies, pytest, and a torch that sees a GPU.
test-gpu:
	PYTHONPATH=$(SOURCE):$$PYTHONPATH $(PYTHON) benchmarks/gpu/report.py $(REPORT)

test-faults: .venv/.dev
	$(BIN)/pytest -q -n 2 tests/faults

# Needs micromamba. Everything is at its newest: conda-forge's Python, and what PyPI has for it.
test-conda:
	micromamba create -y -q -p $(CURDIR)/.venv-conda -c conda-forge python uv
	.venv-conda/bin/uv pip install --quiet --python .venv-conda/bin/python --editable .
	out=$$(mktemp -d) && trap 'rm -rf $$out' EXIT && \
	.venv-conda/bin/millpond train cartpole --until-return 475 --out $$out && \
	grep -q '"stopped_by": "until_return"' $$out/summary.json

# Needs iproute2, and root for its network namespaces.
chaos: .venv/.dev
	$(BIN)/pytest -q -s tests/long/test_chaos.py

soak: .venv/.dev
	$(BIN)/pytest -q -s tests/long/test_soak.py

# Needs promtool, kustomize and iproute2, and root for its network namespaces.
test-deploy: .venv/.dev
	$(BIN)/pytest -q tests/deploy --ignore tests/deploy/test_compose.py --ignore tests/deploy/test_cluster.py

# Needs a Docker engine with Compose.
test-compose: .venv/.dev
	$(BIN)/pytest -q tests/deploy/test_compose.py

# Needs kubectl, pointed at a cluster. docs/kubernetes.md says how the image gets there.
test-kubernetes: .venv/.dev
	$(BIN)/pytest -q tests/deploy/test_cluster.py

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
