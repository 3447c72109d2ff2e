# Each target first installs what it lacks, and says so.

MAKEFLAGS += --no-print-directory
JOBS ?= $(shell nproc)
PRESET ?= $(if $(shell command -v nvcc),cuda,dev)
DEMO_PRESET ?= release
FLEET_NODES ?= 2048
CUDASIM ?= ../shared/cudasim/run
# Without a GPU, the tests run the wheel's CUDA code under cudasim, if that is there.
has_gpu = $(findstring GPU-,$(shell nvidia-smi -L 2>/dev/null))
SHARED_CUDART ?= $(if $(has_gpu),OFF,$(if $(wildcard $(CUDASIM)),ON,OFF))
export PATH := $(CURDIR)/build/venv/bin:$(PATH):$(CURDIR)/build/cuda-tools/bin

# Python's processes start several times faster from bytecode, which uv does not write.
export PYTHONPYCACHEPREFIX ?= $(CURDIR)/build/pycache
unexport PYTHONDONTWRITEBYTECODE

build = cmake --preset $(1) --log-level=NOTICE && cmake --build --preset $(1) -j $(JOBS)

.PHONY: all wheel dist demo demo-torch test sanitizer-builds sanitize integration lint format headers bench budget soak campaign gpu-kit gpu-check clean

all:
	@scripts/install-missing.sh build
	$(call build,release)

demo:
	@scripts/install-missing.sh build
	$(call build,$(DEMO_PRESET))
	@scripts/demo.sh build/$(DEMO_PRESET)/bin build/demo

wheel:
	@scripts/install-missing.sh build torch
	rm -rf build/wheel
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) python -m pip wheel -q --no-build-isolation --no-deps -w build/wheel \
	  --config-settings build-dir=build/python --config-settings cmake.define.SDCWATCH_WERROR=$(or $(CI),OFF) \
	  --config-settings cmake.define.SDCWATCH_SHARED_CUDART=$(SHARED_CUDART) \
	  --config-settings cmake.define.SDCWATCH_PROGRAM=$(WHEEL_PROGRAM) .
	python -m pip install -q --no-deps --force-reinstall build/wheel/*.whl

dist: gpu-kit
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/dist.sh

demo-torch: wheel
	@scripts/demo-torch.sh build/demo-torch

test:
	@scripts/install-missing.sh build torch test python frameworks object-store
	$(call build,$(PRESET))
	$(MAKE) wheel WHEEL_PROGRAM=$(CURDIR)/build/$(PRESET)/bin/sdcwatch
	ctest --preset $(PRESET) -j $(JOBS)
	pytest -q tests/python -n $(JOBS) --dist loadfile

sanitizer-builds:
	@scripts/install-missing.sh build test sanitize
	$(call build,asan)
	$(call build,tsan)

sanitize: sanitizer-builds
	ctest --preset asan -j $(JOBS)
	ctest --preset tsan

integration:
	@scripts/install-missing.sh build test fleet browser python cuda-tools nvml object-store helm
	$(call build,$(PRESET))
	BUILD_DIR=build/$(PRESET) pytest -q tests/integration -n $(JOBS) --dist loadgroup

lint:
	@scripts/install-missing.sh build test python torch frameworks nvml
	scripts/lint.sh $(JOBS)

format:
	@scripts/install-missing.sh python
	scripts/lint.sh --format

bench: wheel
	@scripts/install-missing.sh test frameworks bench browser cuda-tools
	$(call build,$(PRESET)) --target all benchmarks
	@for program in build/$(PRESET)/bin/bench_*; do \
	  case $$program in *fleet_year) continue;; esac; echo "== $$program"; $$program || exit; done
	rm -rf build/large-fleet && mkdir build/large-fleet
	build/$(PRESET)/bin/bench_fleet_year 1 usual $(FLEET_NODES) build/large-fleet/fleet.db
	python bench/fleet_status.py build/$(PRESET)/bin/sdcwatch build/large-fleet/fleet.db && rm -r build/large-fleet
	@[ $(PRESET) != cuda ] || python3 bench/hot_loop.py --table build/cuda/tests/cuda/liball_kernels.a
	build/$(PRESET)/bin/generated_job build/large-job 16384 200 9000
	python bench/report.py build/$(PRESET)/bin/sdcwatch build/large-job && rm -r build/large-job
	python bench/torch_scan.py
	OMP_NUM_THREADS=1 python bench/torch_replay.py context
	OMP_NUM_THREADS=1 python bench/torch_replay.py scale
	OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 bench/torch_stragglers.py --paced
	OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 3 bench/torch_megatron.py
	OMP_NUM_THREADS=1 python bench/torch_host.py
	OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 bench/torch_overhead.py default

budget: wheel
	@scripts/install-missing.sh frameworks bench
	python bench/budget.py $(CUDASIM)
	for job in llama_1b llama_8b moe resnet liger; do $(CUDASIM) --torch python bench/reach.py $$job 16 || exit; done

soak: wheel
	OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 bench/torch_soak.py

headers:
	@scripts/install-missing.sh build sanitize
	scripts/check-headers.sh $(JOBS)

gpu-kit:
	@scripts/install-missing.sh build test
	scripts/gpu-kit.sh

# It installs nothing, since machines with GPUs often have no network.
gpu-check:
	python3 scripts/gpu_check.py

campaign: wheel
	@scripts/install-missing.sh frameworks bench
	rm -rf build/campaign
	OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 3 bench/campaign.py
	OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 3 bench/kernel_campaign.py
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive torchrun --standalone --nproc-per-node 2 bench/false_proofs.py
	for check in default passive checkpointing sdcguard; do \
	  OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 4 bench/torch_overhead.py $$check || exit; done
	for check in default passive; do \
	  OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 4 bench/torch_overhead.py $$check --job tiny --pairs 2000 || exit; done

clean:
	rm -rf build
