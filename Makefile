# Each target first installs what it lacks, and says so.

MAKEFLAGS += --no-print-directory
JOBS ?= $(shell nproc)
PRESET ?= $(if $(shell command -v nvcc),cuda,dev)
export PATH := $(CURDIR)/build/venv/bin:$(PATH):$(CURDIR)/build/cuda-tools/bin

build = cmake --preset $(1) --log-level=NOTICE && cmake --build --preset $(1) -j $(JOBS)

.PHONY: all demo test sanitize integration lint format bench clean

all:
	@scripts/install-missing.sh build
	$(call build,release)

demo: all
	@scripts/demo.sh build/release/bin build/demo

test:
	@scripts/install-missing.sh build test
	$(call build,$(PRESET))
	ctest --preset $(PRESET) -j $(JOBS)

sanitize:
	@scripts/install-missing.sh build test sanitize
	$(call build,asan)
	ctest --preset asan -j $(JOBS)
	$(call build,tsan)
	ctest --preset tsan

integration:
	@scripts/install-missing.sh build test python cuda-tools
	$(call build,$(PRESET))
	SDCWATCH_BUILD_DIR=build/$(PRESET) pytest -q

lint:
	@scripts/install-missing.sh build test python
	scripts/lint.sh $(JOBS)

format:
	@scripts/install-missing.sh python
	scripts/lint.sh --format

bench:
	@scripts/install-missing.sh build test cuda-tools
	$(call build,$(PRESET))
	@for program in build/$(PRESET)/bin/bench_*; do echo "== $$program"; $$program || exit; done
	@[ $(PRESET) != cuda ] || python3 bench/hot_loop.py build/cuda/tests/cuda/liball_kernels.a

clean:
	rm -rf build
