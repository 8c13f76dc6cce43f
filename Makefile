# Each target but test-gpu makes the environment that it needs.
# ARGS goes to pytest or to the benchmark.
PYTHON ?= python3
TORCH ?= torch==2.13.0
DEVICE ?= cpu
# Tests at once. With 0, pytest itself runs them.
WORKERS ?= auto

.PHONY: demo test test-slow test-oldest test-middle test-newest test-cluster test-exhaustive test-nccl test-nccl-old test-gpu rehearse-gpu lint docs bench bench-scale soak

demo: .venv/ready
	.venv/bin/safestep demo

test: .venv/ready
	.venv/bin/python -m pytest -n $(WORKERS) --dist worksteal -m "not slow" $(ARGS)

test-slow: .venv/ready
	.venv/bin/python -m pytest -n $(WORKERS) --dist worksteal -m slow $(ARGS)

# The tests marked `tooling` check our packaging and docs, which no framework's age affects.
test-oldest test-middle: test-%: .venv-%/ready
	.venv-$*/bin/python -m pytest -m "not tooling" $(ARGS)

# A new environment each time, so that it has today's releases. It runs on CPUs and on the stand-in.
test-newest:
	rm -rf .venv-newest
	$(MAKE) .venv-newest/ready
	.venv-newest/bin/pip list | grep -iE '^(torch|transformers|accelerate|deepspeed|lightning) '
	.venv-newest/bin/python -m pytest -n $(WORKERS) --dist worksteal -m "not tooling" $(ARGS)
	TEST_DEVICE=stand-in .venv-newest/bin/python -m pytest -m "nccl or stand_in" $(ARGS)

# Needs root. Its tests mostly wait, for a time limit or a silent host, so four run at once.
CLUSTER_PACKAGES = iproute2 slurmctld slurmd slurm-client munge
test-cluster: .venv/ready
	@dpkg -s $(CLUSTER_PACKAGES) >/dev/null 2>&1 || { apt-get update --quiet && \
		DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends $(CLUSTER_PACKAGES); }
	.venv/bin/python -m pytest -n 4 --dist loadgroup -m cluster tests/cluster $(ARGS)

test-exhaustive: .venv/ready
	.venv/bin/python -m pytest -m exhaustive $(ARGS)

test-nccl: .venv-cuda/ready
	TEST_DEVICE=stand-in .venv-cuda/bin/python -m pytest -m "nccl or stand_in" $(ARGS)

# torch 2.16 has only ProcessGroupNCCL2, so the tests that meet ProcessGroupNCCL run on 2.14.
test-nccl-old: .venv-cuda-old/ready
	TEST_DEVICE=stand-in .venv-cuda-old/bin/python -m pytest -m old_nccl $(ARGS)

# Installs nothing, so that it works offline: it takes the torch and frameworks that PYTHON has.
test-gpu:
	TEST_DEVICE=cuda $(PYTHON) -m tests.gpu_run $(ARGS)

rehearse-gpu: .venv-cuda/ready
	TEST_DEVICE=stand-in STAND_IN_GPUS=1 .venv-cuda/bin/python -m tests.gpu_run --cost-steps=2 $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# The pages are copied as they lie, so that their links work in the site as in the repository.
docs: .venv-docs/ready
	rm -rf build/manual && mkdir -p build/manual
	cp -R *.md LICENSE docs examples build/manual
	.venv-docs/bin/zensical build --clean --strict

bench: .venv/ready
	TEST_DEVICE=$(DEVICE) .venv/bin/python -m benchmarks.overhead $(ARGS)

bench-scale: .venv/ready
	.venv/bin/python -m benchmarks.scale $(ARGS)

soak: .venv/ready
	.venv/bin/python -m benchmarks.soak $(ARGS)
	.venv/bin/python -m benchmarks.kills $(ARGS)

# torch goes first, or the frameworks would each choose a release of it.
define install
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(TORCH)
	DS_ACCELERATOR=cpu $(@D)/bin/pip install --quiet -r $< -e .
	touch $@
endef

.venv/ready: tests/stacks/current.txt pyproject.toml
	$(install)

.venv-middle/ready: tests/stacks/middle.txt pyproject.toml
	$(install)

.venv-docs/ready: docs/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $<
	touch $@

# CUDA builds of torch, for the stand-in. Each takes 6 GB, and needs no GPU.
.venv-cuda/ready: override TORCH = -r tests/stacks/requirements-cuda.txt
.venv-cuda/ready: tests/stacks/current.txt tests/stacks/requirements-cuda.txt pyproject.toml
	$(install)

.venv-cuda-old/ready: override TORCH = torch==2.14.1
.venv-cuda-old/ready: tests/stacks/current.txt pyproject.toml
	$(install)

.venv-newest/ready: override TORCH = torch
.venv-newest/ready: tests/stacks/newest.txt pyproject.toml
	$(install)

# conda-forge has a small CPU build of this torch. PyPI's brings gigabytes of CUDA.
.venv-oldest/ready: tests/stacks/oldest.txt pyproject.toml
	rm -rf $(@D)
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge \
			python=3.10 'pytorch=2.3.1=cpu*' numpy=1.26.4 pip; \
	else \
		$(PYTHON) -m venv $(@D) && $(@D)/bin/pip install --quiet torch==2.3.1; \
	fi
	$(@D)/bin/pip install --quiet -r $< -e .
	DS_ACCELERATOR=cpu $(@D)/bin/pip install --quiet --no-build-isolation -r $< deepspeed==0.14.4
	touch $@
