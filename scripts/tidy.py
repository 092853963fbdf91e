"""Runs clang-tidy on every C++ and CUDA file that the build folder compiles."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def clang_flags(command: str) -> list[str]:
    """Keeps what says how to read the file. The rest is for g++ or nvcc, and clang would reject it."""
    words = shlex.split(command.replace("-isystem=", "-isystem "))
    flags = ["-std=c++20", "-Wno-deprecated-declarations"]  # libstdc++ 12 warns of its own stable_sort.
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


def tidy(file: str, command: str) -> bool:
    arguments = ["clang-tidy-22", "--quiet", file, "--", *clang_flags(command)]
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {each["file"]: each["command"] for each in entries if not Path(each["file"]).is_relative_to(build)}
    wanted = {str(Path(name).resolve()) for name in sys.argv[2:]}
    files = [file for file in commands if not wanted or file in wanted]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(lambda file: tidy(file, commands[file]), files))
    print(f"clang-tidy: {sum(passed)} of {len(files)} files are clean")
    return 0 if files and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
