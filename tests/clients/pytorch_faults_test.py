"""A mismatch and a killed rank each end in a Python exception with Braid's text.

Run it as `braid run -- python3 pytorch_faults_test.py`, without MPS. It starts its own ranks, since a launcher would
end them all when one dies.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile

SIZE = 3


def run_rank(rank, store):
    import torch
    import torch.distributed as dist

    def expect_error(count, group, pattern):
        values = torch.ones(count, device="cuda")
        try:
            # PyTorch asks for the state before it looks at the stream, so now and then only the next call tells.
            for _ in range(2):
                dist.all_reduce(values, group=group, async_op=True).wait()
        except RuntimeError as error:
            assert re.search(pattern, str(error)), error
        else:
            raise AssertionError("the calls succeeded")

    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl", init_method=f"file://{store}", rank=rank, world_size=SIZE)
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        value = torch.ones(1, device="cuda")
        dist.all_reduce(value, group=group, async_op=True).wait()
        assert value.item() == SIZE

    versions = r"ranks 0,2 AllReduce\(count=5120, float32, sum\); rank 1 AllReduce\(count=2560, float32, sum\)"
    expect_error(2560 if rank == 1 else 5120, groups[0], "call 2 differs: " + versions)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    expect_error(5120, groups[1], r"rank 1 \(host .*, process \d+\) died")
    os._exit(0)


def main():
    # By default PyTorch's watchdog ends the process, with the same text, before Python can catch anything.
    environment = {**os.environ, "TORCH_NCCL_BLOCKING_WAIT": "1", "NCCL_MULTI_RANK_GPU_ENABLE": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, f"{folder}/store"]
        ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(SIZE)]
        try:
            statuses = [rank.wait(timeout=120) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
    assert statuses == [0, -signal.SIGKILL, 0], statuses
    print("PyTorch faults: 2 passed, 0 failed")


if len(sys.argv) > 1:
    run_rank(int(sys.argv[2]), sys.argv[1])
else:
    main()
