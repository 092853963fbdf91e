"""scripts/layers.py accepts a small sound source tree, and names each kind of breach that is added to that tree."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/layers.py"
SOUND = {
    "base/text.hpp": "#include <fmt/format.h>\n#include <string>",
    "base/system.hpp": "#include <unistd.h>",
    "topology/discovery/sysfs.hpp": "",
    "plan/planner.hpp": '#include <nccl.h>\n#include "base/text.hpp"',
    "driver/table.hpp": "X(cudaFree) X(cuMemMap, 10020)",
    "driver/load_driver.cpp": "cudaGetDriverEntryPointByVersion(name);",
    "memory/pool.cpp": 'check(driver().cudaFree(block) == cudaSuccess, "cudaFree()");  // Unlike cudaFree(0).',
    "executor/cuda/device/pdl.cuh": "cudaGridDependencySynchronize();",
    "executor/cuda/kernels/ring.cuh": '#include "executor/cuda/device/pdl.cuh"',
    "executor/cuda/host/runtime.hpp": '#include "driver/table.hpp"\nauto stream = cudaStream_t(nullptr);',
}
# A file, its text, and what the script must say of it.
BREACHES = [
    ("memory/new.hpp", '#include "executor/cuda/host/runtime.hpp"', "of a later layer"),
    ("base/new.hpp", "#include <plan/planner.hpp>", "of a later layer"),
    ("base/new.hpp", '#include "../plan/planner.hpp"', "not a path from src/"),
    ("extras/new.hpp", "", "no known layer"),
    ("algorithm/new.hpp", "#include <fstream>", "must be pure, but includes fstream"),
    ("algorithm/new.hpp", "#include <cuda_runtime.h>", "must be pure, but includes cuda_runtime.h"),
    ("plan/new.cpp", "#include <sys/socket.h>", "must be pure, but includes sys/socket.h"),
    ("plan/new.cpp", '#include "base/system.hpp"', "unistd.h through base/system.hpp"),
    ("topology/search/new.cpp", '#include "topology/discovery/sysfs.hpp"', "must be pure"),
    ("executor/cuda/device/new.cuh", '#include "executor/cuda/kernels/ring.cuh"', "is a device primitive"),
    ("executor/cuda/device/new.cuh", '#include "executor/cuda/host/runtime.hpp"', "is a device primitive"),
    ("comm/new.cpp", "::cudaSetDevice(0);", "uses cudaSetDevice directly"),
    ("driver/new.cpp", "cuInit(0);", "uses cuInit directly"),
    ("memory/new.cpp", "return {block, cudaFree};", "uses cudaFree directly"),
    ("executor/cuda/kernels/new.cu", "kernel<<<1, 1>>>();", "launches a kernel"),
]


def check(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text + "\n")
        return subprocess.run([sys.executable, SCRIPT, folder], capture_output=True, text=True, check=False)


class Layers(unittest.TestCase):
    def test_a_sound_tree_passes(self):
        result = check(SOUND)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)

    def test_an_empty_tree_fails(self):
        self.assertEqual(check({}).returncode, 1)

    def test_each_breach_fails(self):
        for name, text, expected in BREACHES:
            with self.subTest(file=name, text=text):
                result = check(SOUND | {name: text})
                self.assertEqual(result.returncode, 1)
                self.assertIn(f"src/{name}: ", result.stdout)
                self.assertIn(expected, result.stdout)


if __name__ == "__main__":
    unittest.main()
