# A thin front for the CMake presets. `make PRESET=debug` builds for gdb, in build-debug.
PRESET ?= release
BUILD := $(if $(filter release,$(PRESET)),build,build-$(PRESET))

.PHONY: all setup demo test lint install deb clean
.NOTPARALLEL:

all:
	cmake --preset $(PRESET) $(CMAKE_FLAGS)
	cmake --build --preset $(PRESET) --parallel $$(nproc)

setup:
	scripts/install-packages

demo: setup all
	$(BUILD)/bin/braid bench --ranks 4 --factor 8 --max-bytes 16M

test: setup all
	ctest --preset $(PRESET)

lint:
	scripts/lint $(BUILD)

install: all
	cmake --install $(BUILD) --strip $(if $(PREFIX),--prefix "$(PREFIX)")

deb: all
	cpack --config $(BUILD)/CPackConfig.cmake -B $(BUILD)

clean:
	rm -rf build build-package build-debug build-asan build-tsan
