"""Runs the distributed_test.py of PyTorch's wheel on the backend "nccl" and three virtual GPUs. Every test must pass on
Braid that passes on NCCL. The arguments are the `braid` command, and NCCL's library unless the wheel's own lets ranks
share a GPU. It needs numpy and expecttest."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LEAST_PASSED = 141  # So that a run which skips the tests for several GPUs does not pass.
CONTROL = "test_all_gather_cuda"  # If NCCL fails this too, its failures excuse nothing.
SHARDS = max(1, len(os.sched_getaffinity(0)) // 3)


def run(options, tests, **environment):
    """How many passed, and the names of those that failed."""
    suite = [sys.executable, Path(__file__).parents[1] / "python/upstream.py", *tests]
    environment = os.environ | {"BACKEND": "nccl", "WORLD_SIZE": "3"} | environment
    command = [sys.argv[1], "run", "--gpus", "3", *options, "--", *suite]
    output = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, check=False).stderr
    totals = re.findall(r"^Ran (\d+) tests? in .*\n\n(?:OK|FAILED)(?:.*skipped=(\d+))?", output, re.MULTILINE)
    if not totals:
        sys.exit(output)
    failed = set(re.findall(r"^(?:FAIL|ERROR): (test\w+) \(", output, re.MULTILINE))
    if failed:
        print(output, file=sys.stderr)
    return int(totals[-1][0]) - int(totals[-1][1] or 0) - len(failed), failed


with ThreadPoolExecutor(SHARDS) as pool:
    results = list(pool.map(lambda shard: run([], [], SHARD=f"{shard}/{SHARDS}"), range(SHARDS)))
passed, failed = sum(count for count, _ in results), {name for _, names in results for name in names}
if failed:
    # With these settings NCCL lets three ranks share a GPU.
    settings = {"NCCL_CGA_CLUSTER_SIZE": "0", "NCCL_MAX_CTAS": "32", "LD_PRELOAD": " ".join(sys.argv[2:])}
    failed_on_nccl = run(["--keep-nccl"], [f"Upstream.{name}" for name in failed | {CONTROL}], **settings)[1]
    if CONTROL in failed_on_nccl:
        sys.exit(f"NCCL cannot run here, so it cannot be asked about {', '.join(sorted(failed))}")
    failed -= failed_on_nccl
print(f"{passed} passed; {len(failed)} failed that pass on NCCL", *sorted(failed), sep="\n")
sys.exit(bool(failed) or passed < LEAST_PASSED)
