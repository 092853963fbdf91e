# A thin front for the CMake presets. `make PRESET=debug` builds for gdb, in build-debug.
PRESET ?= release
BUILD := $(if $(filter release,$(PRESET)),build,build-$(PRESET))

.PHONY: all program configure setup demo test lint install deb clean
.NOTPARALLEL:

all: configure
	cmake --build --preset $(PRESET) --parallel $$(nproc)

# The library and the command, without the tests.
program: configure
	@echo "== Compiling the library, its GPU kernels and the braid command on $$(nproc) cores."
	@echo "== From nothing that takes 6 to 10 CPU-minutes, and one step can take two. Without CUDA it takes up to 4."
	cmake --build --preset $(PRESET) --parallel $$(nproc) --target braid

configure:
	cmake --preset $(PRESET) $(CMAKE_FLAGS)

setup:
	@echo "== Looking for missing packages"
	scripts/install-packages

demo: setup program
	@echo "== Running a checked all-reduce on 4 ranks"
	$(BUILD)/bin/braid bench --ranks 4 --factor 8 --max-bytes 16M

test: setup all
	ctest --preset $(PRESET)

lint:
	scripts/lint $(BUILD)

install: program
	cmake --install $(BUILD) --strip $(if $(PREFIX),--prefix "$(PREFIX)")

deb: program
	cpack --config $(BUILD)/CPackConfig.cmake -B $(BUILD)

clean:
	rm -rf build build-package build-debug build-asan build-tsan
