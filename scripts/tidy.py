"""Runs clang-tidy on every C, C++ and CUDA file that the build folder compiles."""

import bisect
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CONFIG = Path(__file__).resolve().parent.parent / ".clang-tidy"


def clang_flags(command: str) -> list[str]:
    """Keeps what says how to read the file. The rest is for g++ or nvcc, and clang would reject it."""
    words = shlex.split(command.replace("-isystem=", "-isystem "))
    flags = [] if words[-1].endswith(".c") else ["-std=c++20"]
    flags.append("-Wno-deprecated-declarations")  # libstdc++ 12 warns of its own stable_sort.
    for before, word in zip(words, words[1:], strict=False):
        if word.startswith(("-I", "-D")):
            flags.append(word)
        elif before == "-isystem":
            flags += ["-isystem", word]
    if Path(words[0]).name == "nvcc":
        toolkit = Path(words[0]).resolve().parent.parent
        flags += ["-xcuda", f"--cuda-path={toolkit}", "--cuda-gpu-arch=sm_90", "--cuda-device-only", "-nocudalib"]
        flags += ["-isystem", f"{toolkit}/include/cccl", "-Wno-unknown-cuda-version"]
        flags += ["-include", str(Path(__file__).with_name("clang_cuda_gaps.cuh"))]
    return flags


def run_tidy(file: Path, flags: Sequence[str]) -> tuple[bool, str]:
    arguments = ["clang-tidy-22", "--quiet", f"--config-file={CONFIG}", str(file), "--", *flags]
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    return result.returncode == 0, result.stdout or result.stderr


def suspects_among(files: list[Path], flags: Sequence[str]) -> list[Path]:
    """Checks files of one folder as one text, and returns those that need a look by themselves."""
    texts = [file.read_text().rstrip("\n") + "\n" for file in files]
    with tempfile.TemporaryDirectory() as folder:
        joined = Path(folder) / "joined.cpp"
        joined.write_text("".join(texts))
        is_clean, report = run_tidy(joined, [*flags, "-iquote", str(files[0].parent), "-ferror-limit=0"])
    if is_clean:
        return []
    ends = list(itertools.accumulate(text.count("\n") for text in texts))
    lines = re.findall(r"joined\.cpp:(\d+):\d+: error", report)
    named = {files[bisect.bisect_left(ends, int(line))] for line in lines}
    return [file for file in files if file in named] or files


def count_clean(files: list[Path], flags: Sequence[str]) -> int:
    """Most of a run goes on the standard headers, so files are first tried together. Only a file's own run fails it."""
    clean = len(files)
    while files:
        suspects = suspects_among(files, flags) if len(files) > 1 else files
        if not suspects:
            break
        for file in suspects:
            is_clean, report = run_tidy(file, flags)
            if not is_clean:
                print(report, flush=True)
                clean -= 1
        files = [file for file in files if file not in suspects]
    return clean


def sources_in(file: Path) -> list[Path]:
    """Under BRAID_UNITY the build compiles generated files, each of which includes many sources."""
    if file.parent.name != "Unity":
        return [file]
    return [Path(name) for name in re.findall(r'^#include "(.*)"$', file.read_text(), re.MULTILINE)]


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {file: each["command"] for each in entries for file in sources_in(Path(each["file"]))}
    wanted = {Path(name).resolve() for name in sys.argv[2:]}
    files = [file for file in commands if not file.is_relative_to(build) and (not wanted or file in wanted)]

    alike: dict[tuple[Path, tuple[str, ...]], list[Path]] = {}
    for file in files:
        place = file.parent if file.suffix == ".cpp" else file
        alike.setdefault((place, tuple(clang_flags(commands[file]))), []).append(file)
    batches = sorted(alike.items(), key=lambda batch: -len(batch[1]))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = sum(pool.map(lambda batch: count_clean(batch[1], batch[0][1]), batches))
    print(f"clang-tidy: {clean} of {len(files)} files are clean")
    return 0 if files and clean == len(files) else 1


if __name__ == "__main__":
    sys.exit(main())
