"""braid.Communicator on PyTorch's and CuPy's GPU arrays. Run it as `braid run -n 3 -- python3 gpu_arrays_test.py`."""

import os
from types import SimpleNamespace

import cupy
import torch

import braid

COUNT = 100_003


def values(rank, dtype=torch.float32):
    return (torch.arange(COUNT, device="cuda") % 7 + rank).to(dtype)


def total(dtype=torch.float32):
    return sum(values(rank, dtype) for rank in range(comm.size))


def test_dlpack():
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.complex64):
        numbers = values(comm.rank, dtype)
        comm.all_reduce(numbers)
        assert numbers.equal(total(dtype)), dtype
    numbers = cupy.from_dlpack(values(comm.rank))
    comm.all_reduce(numbers, op="max")
    assert torch.from_dlpack(numbers).equal(values(comm.size - 1))


def test_the_cuda_array_interface():
    own, gathered = values(comm.rank), torch.zeros(comm.size, COUNT, device="cuda")
    comm.all_gather(
        *(SimpleNamespace(__cuda_array_interface__=each.__cuda_array_interface__) for each in (own, gathered))
    )
    assert gathered.equal(torch.stack([values(rank) for rank in range(comm.size)]))


def test_a_call_waits_for_the_stream_that_fills_its_array():
    filling, calling, numbers = torch.cuda.Stream(), torch.cuda.Stream(), torch.zeros(COUNT, device="cuda")
    own = values(comm.rank)
    torch.cuda.synchronize()
    with torch.cuda.stream(filling):
        torch.cuda._sleep(100_000_000)
        numbers.copy_(own)
        comm.all_reduce(numbers, stream=calling.cuda_stream)
    calling.synchronize()
    assert numbers.equal(total())


def test_a_group_of_messages():
    own, received, left = values(comm.rank), torch.zeros(COUNT, device="cuda"), (comm.rank - 1) % comm.size
    with braid.group():
        comm.send(own, (comm.rank + 1) % comm.size)
        comm.recv(received, left)
    assert received.equal(values(left))


def test_uneven_counts():
    counts = [1000 * rank + 1 for rank in range(comm.size)]
    own, gathered = values(comm.rank)[: counts[comm.rank]], torch.zeros(sum(counts), device="cuda")
    comm.all_gather(own, gathered, counts=counts)
    comm.barrier()
    assert gathered.equal(torch.cat([values(rank)[:count] for rank, count in enumerate(counts)]))


def test_host_memory_is_refused():
    try:
        comm.all_reduce(torch.ones(1))
    except ValueError as error:
        assert "on the CPU, and the communicator is on GPU" in str(error), error
    else:
        raise AssertionError("it was taken")


gpu = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
torch.cuda.set_device(gpu)
cupy.cuda.Device(gpu).use()
tests = [test for name, test in globals().items() if name.startswith("test_")]
with braid.Communicator.from_env("gpu") as comm:
    for test in tests:
        test()
        comm.check_health()
    if comm.rank == 0:
        print(f"GPU arrays: {len(tests)} passed, 0 failed")
