"""PyTorch under `braid run --zero-copy -n N`: its own tensors go without copies, and may be freed at any time."""

import os
import re
import tempfile
import time
from pathlib import Path

LOG = Path(tempfile.mkdtemp()) / "log"
os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,REG", NCCL_DEBUG_FILE=str(LOG))

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

COUNT = 16 << 20


def checked_sum(turn):
    tensor = torch.full((COUNT,), float(turn + dist.get_rank()), device="cuda")
    dist.all_reduce(tensor)
    ranks = dist.get_world_size()
    assert tensor.eq(ranks * turn + ranks * (ranks - 1) / 2).all(), turn
    return tensor.data_ptr()


def main():
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", device_id=gpu)
    turns = 6
    for turn in range(turns):
        checked_sum(turn)
        # One rank empties its cache while its peers' kernels already wait for it in the next call.
        if turn % dist.get_world_size() == dist.get_rank():
            time.sleep(0.2)
            torch.cuda.empty_cache()
            assert torch.cuda.memory_reserved() < 4 * COUNT
    dist.destroy_process_group()
    [count] = re.findall(r"ran (\d+) calls with zero copy", LOG.read_text())
    assert int(count) == turns, count


if __name__ == "__main__":
    main()
