"""Checks the layering of src/: which folder includes which, and that CUDA is called only through src/driver's table."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A folder may include only itself and the folders before it.
ORDER = "base bootstrap topology algorithm plan protocol driver memory transport executor comm api"
LAYERS = ORDER.split()

# These folders do no I/O, so neither they nor the headers that they include may include a system header.
PURE = ("topology/search/", "algorithm/", "plan/")
IO_FOLDERS = ("bootstrap/", "topology/discovery/", "topology/formats/")
# A header with a suffix or a folder is not of the C++ standard library. The rest are that library's I/O and threads.
SYSTEM_HEADER = re.compile(r".*[./].*|cstdio|csignal|filesystem|fstream|iostream|print|syncstream|thread|future")
# Types, and formatting into strings.
HARMLESS_HEADER = re.compile(r"nccl\.h|cuda_(bf16|fp16|fp8)\.h|fmt/(core|format|ranges)\.h")

# Device primitives know neither the kernels that use them nor the host.
DEVICE = "executor/cuda/device/"
ABOVE_DEVICE = ("executor/cuda/kernels/", "executor/cuda/host/", "executor/cuda/timeslice/")

TABLE = "driver/table.hpp"
MAY_CALL_CUDA = (TABLE, "driver/load_driver.cpp")
DEVICE_INTRINSICS = ("cudaGridDependencySynchronize", "cudaTriggerProgrammaticLaunchCompletion")

INCLUDE = re.compile(r'^\s*#\s*include\s*(["<])([^">]+)', re.MULTILINE)
COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
# A call through the table has a dot before the function's name.
CUDA_NAME = re.compile(r"(?<![.\w])(cu(?:da)?[A-Z]\w*)(\s*[(<])?")


def layer_of(name: str) -> int:
    folder = name.split("/")[0]
    return LAYERS.index(folder) if folder in LAYERS else len(LAYERS)


def order_breaches(name: str, files: dict[str, str]) -> Iterator[str]:
    if layer_of(name) == len(LAYERS):
        yield "lies in no known layer; add its folder to ORDER in scripts/layers.py"
    for bracket, header in INCLUDE.findall(files[name]):
        if header not in files:
            if bracket == '"':
                yield f"includes {header}, which is not a path from src/"
        elif layer_of(header) > layer_of(name):
            yield f"includes {header}, of a later layer"
        elif name.startswith(DEVICE) and header.startswith(ABOVE_DEVICE):
            yield f"is a device primitive, but includes {header}"


def purity_breaches(name: str, files: dict[str, str]) -> Iterator[str]:
    reached = [name] if name.startswith(PURE) else []
    for includer in reached:  # The list grows with each header that is found.
        for _, header in INCLUDE.findall(files[includer]):
            is_system = header not in files and SYSTEM_HEADER.fullmatch(header)
            if header.startswith(IO_FOLDERS) or (is_system and not HARMLESS_HEADER.fullmatch(header)):
                yield f"must be pure, but includes {header}" + (f" through {includer}" if includer != name else "")
            elif header in files and header not in reached:
                reached.append(header)


def cuda_breaches(name: str, files: dict[str, str]) -> Iterator[str]:
    if name in MAY_CALL_CUDA:
        return
    code = COMMENT_OR_LITERAL.sub(" ", files[name])
    if "<<<" in code:
        yield "launches a kernel with <<< >>>, not through driver()"
    for word, bracket in CUDA_NAME.findall(code):
        # Without a bracket, a word is known for a function only if the table has it, as when cudaFree is a deleter.
        is_function = not word.endswith("_t") and (bracket or re.search(rf"X\({word}\b", files[TABLE]))
        if is_function and word not in DEVICE_INTRINSICS:
            yield f"uses {word} directly, not through driver()"


def main() -> int:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parent.parent / "src"
    paths = sorted(path for path in root.rglob("*") if path.suffix in (".h", ".hpp", ".cpp", ".cu", ".cuh"))
    files = {path.relative_to(root).as_posix(): path.read_text() for path in paths}
    checks = (order_breaches, purity_breaches, cuda_breaches)
    breaches = [f"src/{name}: {breach}" for name in files for check in checks for breach in check(name, files)]
    print(*breaches, f"layers: {len(breaches)} breaches in {len(files)} files", sep="\n")
    return 0 if files and not breaches else 1


if __name__ == "__main__":
    sys.exit(main())
