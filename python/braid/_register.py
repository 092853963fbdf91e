"""PyTorch's entry points name this module. `import torch` runs it, so it does as little as it can."""

from datetime import timedelta
from typing import Any

NAME = "braid"


def register() -> None:
    """Makes init_process_group("braid") work. It may be called again."""
    import torch.distributed as dist

    if dist.is_available() and NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create_group, devices=["cpu"])


def _create_group(store: Any, rank: int, size: int, timeout: timedelta) -> object:
    from braid.torch.group import ProcessGroupBraid

    return ProcessGroupBraid(store, rank, size, timeout)
