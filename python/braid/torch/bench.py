"""Times all-reduce from Python on Braid and on Gloo, in the same processes: python -m braid.torch.bench -n 8"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback

import torch
import torch.distributed as dist

SIZES = (8, 512, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20)
BATCHES = 5


def _slowest(seconds: float) -> float:
    shared = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return float(shared)


def _batch(tensor: torch.Tensor, group: dist.ProcessGroup, calls: int, queued: int) -> float:
    """Seconds a call on the slowest rank. `tensor` has a row for each of the calls that are in flight together."""
    rows = list(tensor)
    dist.barrier(group)
    start = time.perf_counter()
    for _ in range(calls):
        if queued == 1:
            dist.all_reduce(rows[0], group=group)
        else:
            for work in [dist.all_reduce(row, group=group, async_op=True) for row in rows]:
                work.wait()
    return _slowest((time.perf_counter() - start) / calls / queued)


def _measure(size: int, group: dist.ProcessGroup, options: argparse.Namespace) -> float:
    ranks = dist.get_world_size()
    pattern = (torch.arange(size // 4, dtype=torch.int32) & 127).float().expand(options.queued, -1)
    tensor = (pattern + dist.get_rank()).contiguous()
    _batch(tensor, group, 1, options.queued)
    if not torch.equal(tensor, pattern * ranks + ranks * (ranks - 1) // 2):
        raise RuntimeError(f"{dist.get_backend(group)} gave a wrong sum of {size} bytes")
    tensor.zero_()  # Repeated sums of anything else would overflow.
    once = _batch(tensor, group, 1 if size > 1 << 20 else 10, options.queued) * options.queued
    calls = max(1, round(options.seconds / BATCHES / once))
    return float(statistics.median(_batch(tensor, group, calls, options.queued) for _ in range(BATCHES)))


def _run_rank(rank: int, folder: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("braid", store=dist.FileStore(f"{folder}/store"), rank=rank, world_size=options.ranks)
    groups = (dist.group.WORLD, dist.new_group(backend="gloo"))
    if rank == 0:
        print(f"float32 sum in place, {options.ranks} ranks, PyTorch {torch.__version__}; microseconds a call")
        print(f"{'bytes':>10} {'Braid':>10} {'Gloo':>10} {'ratio':>7}", flush=True)
    for size in options.bytes:
        braid, gloo = (_measure(size, group, options) * 1e6 for group in groups)
        if rank == 0:
            print(f"{size:>10} {braid:>10.1f} {gloo:>10.1f} {gloo / braid:>7.2f}", flush=True)
    dist.destroy_process_group()


def _fork_rank(rank: int, folder: str, options: argparse.Namespace) -> int:
    if child := os.fork():
        return child
    try:
        _run_rank(rank, folder, options)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main() -> int:
    parser = argparse.ArgumentParser("python -m braid.torch.bench", description="Time all-reduce on Braid and on Gloo.")
    parser.add_argument("-n", "--ranks", type=int, default=2, help="how many processes (default: 2)")
    parser.add_argument("--bytes", type=int, nargs="+", default=SIZES, help="the sizes (default: 8 B to 64 MiB)")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each size and backend (default: 0.5)")
    parser.add_argument("--queued", type=int, default=1, help="make this many asynchronous calls before waiting")
    options = parser.parse_args()
    if not 1 <= options.ranks <= 1024 or options.queued < 1 or not 0 < options.seconds < 1e6:
        parser.error("--ranks must be from 1 to 1024, and --queued and --seconds positive")
    if any(size < 4 or size % 4 for size in options.bytes):
        parser.error("--bytes takes positive multiples of 4")

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        running = {_fork_rank(rank, folder, options) for rank in range(options.ranks)}
        failed = False
        while running:
            child, status = os.wait()
            running.discard(child)
            failed |= status != 0
            for other in running if failed else ():
                os.kill(other, signal.SIGTERM)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
