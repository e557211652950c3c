PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# Further arguments for the benchmarks that train, such as DATA="--data folder".
DATA ?=
# And for the GPU's checks and benchmarks, such as GPU="--output folder".
GPU ?=
# And for bench-skills, such as SKILLS="ppo --seeds 3".
SKILLS ?=
# Which of chaos's ten parts to run, such as PARTS="1 2". Each has 100 faults.
PARTS ?=
# Tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
UV := $(BIN)/uv --quiet

.PHONY: demo test lint proto check-proto promises docs bench bench-learning bench-skills \
  check-runs check-pretend-gpu check-memory check-docs check-journeys check-methods \
  check-vllm check-environments check-models check-plan-execute chaos check-clients check-deploy check-doctor check-ui \
  check-operating check-scale check-cluster check-tinker bench-gpu check-gpu gpu-wheels rehearse-gpu test-oldest

demo: .venv/.base
	$(BIN)/groupmesh demo

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

proto: .venv-proto/.tools
	scripts/generate-stubs src

check-proto: .venv-proto/.tools
	.venv-proto/bin/buf lint proto
	scripts/check-proto-breaks
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && scripts/generate-stubs "$$fresh" \
	  && diff -r -x __init__.py -x __pycache__ "$$fresh/groupmesh/v1" src/groupmesh/v1

promises: .venv/.dev .venv-proto/.tools
	scripts/check-proto-breaks
	scripts/check-proto-breaks --accept
	$(BIN)/python -m tests.promises.surface

docs: .venv/.base
	$(BIN)/python scripts/config_reference.py > docs/config.md

BENCHMARKS := advantages dataset_loading rewards agents capture long_run tracing \
  routing gateway coordinator constrained families shared_trainer tails

# A missed target does not keep the rest from running.
bench: .venv/.bench .venv-vllm/.installed .venv-llama/.installed
	missed=0; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || missed=1; done; \
	  $(BIN)/python -m benchmarks.speed $(DATA) && exit $$missed

# These install nothing from a network. They use the Python that is active, and wheels/ if it exists.
check-gpu bench-gpu: %-gpu:
	$(PYTHON) -m benchmarks.gpu $* $(GPU)

gpu-wheels: .venv/.dev
	$(BIN)/python -m benchmarks.gpu.wheels

rehearse-gpu: gpu-wheels .venv-host/.installed
	scripts/run-offline .venv-host/bin/python -m benchmarks.gpu --rehearse $(GPU)

# What lies closest to torch, transformers, gRPC and the other libraries.
OLDEST_TESTS := tests/trainer tests/services/engine tests/services/gateway/test_endpoint.py \
  tests/core/data tests/core/models tests/core/vision tests/end_to_end/test_training.py

test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/pytest --numprocesses 2 --dist loadgroup $(OLDEST_TESTS)

bench-learning: .venv/.base
	$(BIN)/python -m benchmarks.learning $(DATA)
	$(BIN)/python -m benchmarks.slow_groups $(DATA)

bench-skills: .venv/.dev
	$(BIN)/python -m benchmarks.skills $(SKILLS)

check-runs: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m runs

check-pretend-gpu: .venv/.dev
	TRITON_INTERPRET=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m pretend_gpu tests/pretend_gpu

check-methods: .venv/.dev
	$(BIN)/pytest --numprocesses 2 -m long tests/end_to_end/test_methods.py \
	  tests/shared_mesh/test_methods.py

check-memory: .venv/.base
	$(BIN)/python -m benchmarks.memory

check-docs: .venv/.dev
	$(BIN)/pytest --numprocesses 2 -m long tests/docs

check-journeys: .venv/.dev
	$(BIN)/pytest --verbose -m long tests/journeys

check-vllm: .venv/.dev .venv-vllm/.installed
	GROUPMESH_TEST_VLLM=$(CURDIR)/.venv-vllm/bin/vllm $(BIN)/pytest tests/services/engine \
	  tests/shared_mesh
	$(BIN)/python -m benchmarks.through_vllm .venv-vllm/bin/vllm $(DATA)

check-environments: .venv/.dev .venv-openenv/.package .venv-verifiers/.package
	$(BIN)/pytest --verbose -m long tests/environments tests/services/reward/test_gym.py \
	  tests/shared_mesh/test_environments.py

check-models: .venv/.dev .venv-vllm/.installed
	GROUPMESH_TEST_VLLM=$(CURDIR)/.venv-vllm/bin/vllm $(BIN)/pytest --verbose -m long tests/families

check-plan-execute: .venv/.dev
	$(BIN)/pytest --verbose tests/services/agent_loop/plan_execute

chaos: .venv/.dev .venv-minio/.installed
	$(if $(PARTS),,$(BIN)/pytest --verbose -m long tests/chaos tests/end_to_end/test_interruptions.py)
	PATH=$$PATH:$(CURDIR)/.venv-minio/bin $(BIN)/python -m tests.chaos $(PARTS)

check-clients: .venv/.dev .venv-clients/.installed
	$(BIN)/pytest --verbose -m long tests/clients

check-deploy: .venv/.dev
	scripts/install-deploy-tools .venv-deploy
	PATH=$$PATH:$(CURDIR)/.venv-deploy/bin $(BIN)/pytest --verbose -m long tests/deploy

check-operating: .venv/.dev
	$(BIN)/pytest --verbose -m long tests/operating
	$(BIN)/python -m benchmarks.neighbours

check-scale: .venv/.dev
	$(BIN)/pytest --verbose -m "" tests/scale
	$(BIN)/python -m benchmarks.scale

check-cluster: .venv/.dev .venv-minio/.installed
	PATH=$$PATH:$(CURDIR)/.venv-minio/bin $(BIN)/pytest --verbose -m long tests/cluster

check-tinker: .venv/.dev .venv-tinker/.installed
	$(BIN)/pytest --verbose -m long tests/tinker

# The newest cookbook names a renderer package that these recipes do not use, and that may not
# resolve. So it goes over whichever release does.
.venv-tinker/.installed: | .venv/.dev
	$(PYTHON) -m venv --without-pip .venv-tinker
	$(UV) pip install --python .venv-tinker 'tinker>=0.43' tinker-cookbook pyrage pytest \
	  sympy pylatexenc math-verify
	$(UV) pip install --python .venv-tinker --no-deps 'tinker-cookbook>=0.8'
	touch $@

.venv-minio/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-minio --channel conda-forge \
	  minio-server minio-client
	touch $@

.venv-llama/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-llama --channel conda-forge 'llama.cpp=*=cpu*'
	touch $@

check-doctor: .venv/.dev
	$(BIN)/pytest --verbose -m "" tests/looking/test_doctor.py

check-ui: .venv/.dev .venv/.ui-check
	command -v chromium || { apt-get update -qq && apt-get install -y -qq chromium; }
	$(BIN)/pytest --verbose -m long tests/looking/browser tests/trainer/loop/test_trackers.py
	$(BIN)/python -m benchmarks.page

.venv-clients/.installed: tests/clients/requirements.txt
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --quiet --requirement $<
	npm install --silent --prefix .venv-clients openai
	touch $@

.venv-%/.package: | .venv/.dev
	$(PYTHON) -m venv --clear --without-pip .venv-$*
	$(UV) pip install --python .venv-$* $* uv
	touch $@

.venv-vllm/.installed: scripts/install-vllm
	PYTHON=$(PYTHON) $< .venv-vllm
	touch $@

# pyenv lets only a version that is named be found.
.venv-host/.installed: benchmarks/gpu/host.txt | .venv/.dev
	PYENV_VERSION=3.12 python3.12 -m venv --clear --without-pip .venv-host
	$(UV) pip install --python .venv-host --requirements $<
	touch $@

# The lowest version that pyproject.toml allows of each. There, SmolVLM's tests need torchvision.
.venv-oldest/.installed: pyproject.toml | .venv/.dev
	$(PYTHON) -m venv --clear --without-pip .venv-oldest
	$(UV) pip install --python .venv-oldest --resolution lowest-direct --editable . \
	  --requirements $< --extra datasets --extra mcp --extra quantization --extra vision \
	  --extra reasoning-gym 'torchvision>=0.26'
	$(UV) pip install --python .venv-oldest hypothesis pytest-asyncio pytest-timeout pytest-xdist
	touch $@

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[vision]'
	touch $@

.venv/.dev .venv/.bench .venv/.ui-check: .venv/.%: .venv/.base
	$(PIP) --editable '.[$*]'
	touch $@

.venv-proto/.tools: scripts/proto-tools.txt
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet --requirement $<
	touch $@
