"""PyTorch's "nccl" backend on Braid, against one process. Run it as `braid run -n 4 -- python3 pytorch_test.py`."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from proof import CallLog
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RANK = int(os.environ["RANK"])
SIZE = int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", RANK % torch.cuda.device_count())


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(37, 256), nn.Tanh(), nn.Linear(256, 11)).to(DEVICE, torch.float64)


def train(model, share=0, shares=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    generator = torch.Generator().manual_seed(1)
    for _ in range(3):
        batch = torch.randn(8 * SIZE, 37, generator=generator, dtype=torch.float64).to(DEVICE)
        optimizer.zero_grad()
        model(batch.chunk(shares)[share]).square().mean().backward()
        optimizer.step()
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]


def assert_trains_like_one_process(parallelize, share, shares):
    model = new_model()
    expected = train(copy.deepcopy(model))
    torch.testing.assert_close(train(parallelize(model), share, shares), expected, rtol=1e-9, atol=1e-11)


def test_ddp():
    assert_trains_like_one_process(nn.parallel.DistributedDataParallel, RANK, SIZE)


def test_fsdp2():
    mesh = init_device_mesh("cuda", (SIZE,))
    assert_trains_like_one_process(lambda model: fully_shard(model, mesh=mesh), RANK, SIZE)


def test_tensor_parallelism_on_a_mesh():
    mesh = init_device_mesh("cuda", (SIZE // 2, 2), mesh_dim_names=("data", "tensor"))

    def parallelize(model):
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return fully_shard(model, mesh=mesh["data"])

    assert_trains_like_one_process(parallelize, RANK // 2, SIZE // 2)


def test_uneven_all_to_all():
    def length(sender, receiver):
        return 0 if 1 in (sender, receiver) else 1000 * sender + receiver

    def message(sender, receiver):
        return torch.arange(length(sender, receiver), device=DEVICE) + 10 * sender + receiver

    expected = torch.cat([message(peer, RANK) for peer in range(SIZE)])
    received = torch.zeros_like(expected)
    sent = torch.cat([message(RANK, peer) for peer in range(SIZE)])
    sizes = [length(peer, RANK) for peer in range(SIZE)], [length(RANK, peer) for peer in range(SIZE)]
    dist.all_to_all_single(received, sent, *sizes)
    assert torch.equal(received, expected)


def test_batched_send_and_receive():
    sent = torch.full((3_000_000,), RANK, device=DEVICE)
    received = torch.empty_like(sent)
    calls = [dist.P2POp(dist.isend, sent, (RANK + 1) % SIZE), dist.P2POp(dist.irecv, received, (RANK - 1) % SIZE)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    assert (received == (RANK - 1) % SIZE).all()


def test_sub_groups():
    groups = [dist.new_group(list(range(parity, SIZE, 2))) for parity in (0, 1)]
    value = torch.tensor([RANK], device=DEVICE)
    dist.all_reduce(value, group=groups[RANK % 2], async_op=True).wait()
    assert value.item() == sum(range(RANK % 2, SIZE, 2))


def test_a_captured_all_reduce():
    value = torch.zeros(1000, device=DEVICE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(value)
    for step in range(5):
        value.fill_(RANK + step)
        graph.replay()
        dist.all_reduce(value)
        assert (value == SIZE * sum(range(step, step + SIZE))).all()


def test_the_profiler_counts_our_kernels_as_communication():
    small, large = torch.ones(8, device=DEVICE), torch.ones(1 << 22, device=DEVICE)
    received = torch.empty(SIZE * 8, device=DEVICE)
    sent = torch.ones_like(received)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        dist.all_reduce(small)
        dist.all_reduce(large)
        dist.all_to_all_single(received, sent)
        torch.cuda.synchronize()
    on_gpu = {event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA}
    kernels = {name for name in on_gpu if not name.startswith(("nccl:", "Memcpy", "Memset"))}
    assert len(kernels) >= 2, on_gpu
    assert all(name.startswith("nccl") and "Kernel" in name and "Braid" in name for name in kernels), kernels


def main():
    log = CallLog()
    if "--two-hosts" in sys.argv:
        os.environ["NCCL_HOSTID"] = str(2 * RANK // SIZE)
    torch.cuda.set_device(DEVICE)
    # With a device, PyTorch connects at once and splits; without, it makes each communicator on first use.
    tidy = "--untidy" not in sys.argv
    dist.init_process_group("nccl", device_id=DEVICE if tidy else None)
    tests = [test for name, test in globals().items() if name.startswith("test_")]
    for test in tests:
        with log.expecting_calls():
            test()
            torch.cuda.synchronize()
    if RANK == 0:
        print(f"PyTorch {torch.__version__}: {len(tests)} passed, 0 failed")
    if tidy:
        dist.destroy_process_group()


main()
