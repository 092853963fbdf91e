"""Braid: collective communication behind NCCL's C ABI.

Importing this loads nothing. Braid's library has NCCL's name, so if it came first, PyTorch would take it for its own.
"""

from pathlib import Path

__all__ = ["__version__", "cmake_dir", "command_path", "include_dir", "library_path"]
__version__ = "0.1.0"

_HOME = Path(__file__).parent


def library_path() -> Path:
    """Braid's libnccl.so.2."""
    return _HOME / "lib" / "libnccl.so.2"


def command_path() -> Path:
    """The `braid` program."""
    return _HOME / "bin" / "braid"


def include_dir() -> Path:
    """The folder of nccl.h, braid.h and braid.hpp."""
    return _HOME / "include"


def cmake_dir() -> Path:
    """What Braid_DIR must be for find_package(Braid)."""
    return _HOME / "cmake"
