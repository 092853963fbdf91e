"""The host calls of NVIDIA's nccl4py. Run it as `braid run -n 3 -- python3 nccl4py_test.py`. With --on-nccl it does not
ask for proof that Braid answered, and so shows that NCCL gives the same results."""

import contextlib
import os
import sys
from importlib.util import find_spec

import torch
import torch.distributed as dist
from proof import CallLog

if find_spec("nccl") is None:
    print("[  SKIPPED ] nccl4py is not installed")
    sys.exit()

import nccl.core as nccl

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE
GPU = RANK % torch.cuda.device_count()
PART = 1000
ON_NCCL = "--on-nccl" in sys.argv


def values(rank, dtype=torch.float32):
    return (torch.arange(PART * SIZE, device="cuda") % 5 + rank).to(dtype)


def terms(dtype=torch.float32):
    return torch.stack([values(rank, dtype) for rank in range(SIZE)])


def result_of(call, source, count, *arguments, **keywords):
    target = source.new_zeros(count)
    call(source, target, *arguments, **keywords)
    return target


def expect_working(communicator):
    assert (result_of(communicator.allreduce, torch.ones(9, device="cuda"), 9, nccl.SUM) == communicator.nranks).all()


def destroy(communicator):
    # After these calls NCCL 2.32.3 does not return from it, with ranks that share a GPU.
    if not ON_NCCL:
        communicator.destroy()


def test_reductions():
    for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int32, torch.uint8):
        own, each = values(RANK, dtype), terms(dtype)
        for op, expected in [(nccl.SUM, each.sum(0)), (nccl.MAX, each.amax(0)), (nccl.MIN, each.amin(0))]:
            assert result_of(comm.allreduce, own, len(own), op).equal(expected.to(dtype))
            assert result_of(comm.reduce_scatter, own, PART, op).equal(expected.to(dtype).chunk(SIZE)[RANK])
            assert result_of(comm.reduce, own, len(own), op, 0).equal(expected.to(dtype)) or RANK != 0


def test_a_premultiplied_sum():
    op = comm.create_pre_mul_sum(0.5, nccl.FLOAT32)
    assert result_of(comm.allreduce, values(RANK), PART * SIZE, op).equal(terms().sum(0) / 2)
    op.close()


def test_movements():
    own, each = values(RANK), terms()
    assert result_of(comm.allgather, own, each.numel()).equal(each.flatten())
    assert result_of(comm.broadcast, own, len(own), SIZE - 1).equal(each[-1])
    assert result_of(comm.alltoall, own, len(own)).equal(each.view(SIZE, SIZE, PART)[:, RANK].flatten())
    assert result_of(comm.gather, own, each.numel(), 0).equal(each.flatten()) or RANK != 0
    assert result_of(comm.scatter, own, PART, 0).equal(each[0].chunk(SIZE)[RANK])
    received = torch.zeros_like(own)
    with nccl.group():
        comm.send(own, NEXT)
        comm.recv(received, PREVIOUS)
    assert received.equal(each[PREVIOUS])


def test_a_calls_config():
    config = nccl.NCCLCollConfig(max_ctas=2)
    assert result_of(comm.allreduce, values(RANK), PART * SIZE, nccl.SUM, config=config).equal(terms().sum(0))


def test_queries():
    assert (comm.rank, comm.nranks, comm.device.device_id, comm.get_async_error()) == (RANK, SIZE, GPU, 0)
    for team in (comm.team_world, comm.team_lsa):
        assert (team.n_ranks, team.rank, team.stride) == (SIZE, RANK, 1)
        assert comm.team_rank_to_world(team, NEXT) == NEXT
    assert comm.team_rail.n_ranks == 1


def test_a_put_into_a_window():
    inbox = nccl.torch.empty(2, PART * SIZE)
    inbox[0], inbox[1] = values(RANK), 0
    window = comm.register_window(inbox, nccl.WindowFlag.COLL_SYMMETRIC)
    assert window.user_ptr == inbox.data_ptr()
    assert window.get_peer_device_pointer(NEXT, 64) == window.get_lsa_device_pointer(NEXT) + 64
    expect_working(comm)
    comm.put_signal(inbox[0], NEXT, window, len(inbox[0]))
    comm.signal(NEXT)
    comm.wait_signal([nccl.WaitSignalDesc(peer=PREVIOUS, op_count=2)])
    assert inbox[1].equal(values(PREVIOUS))
    expect_working(comm)
    window.close()


def test_a_registered_buffer():
    numbers = nccl.torch.empty(PART * SIZE).copy_(values(RANK))
    registration = comm.register_buffer(numbers)
    comm.allreduce(numbers, numbers, nccl.SUM)
    assert numbers.equal(terms().sum(0))
    registration.close()


def test_properties_and_a_device_communicator():
    versions = nccl.get_version()
    if versions.libnccl.version < versions.nccl_bindings:
        print(f"nccl4py {nccl.__version__} itself refuses these on NCCL {versions.libnccl.version}")
        return
    assert (comm.cuda_dev, comm.device_api_support, comm.n_lsa_teams) == (GPU, True, 1)
    device_comm = comm.create_dev_comm(nccl.NCCLDevCommRequirements(lsa_barrier_count=4))
    assert (device_comm.dev_comm.rank, device_comm.dev_comm.lsa_size) == (RANK, SIZE)
    device_comm.close()


def test_a_split_and_its_suspend():
    part = comm.split(RANK % 2, -RANK, nccl.NCCLConfig(comm_name="part"))
    assert part.rank == (SIZE - 1 - RANK) // 2
    expect_working(part)
    part.suspend()
    assert part.get_mem_stat(nccl.NcclCommMemStat.GPU_MEM_SUSPENDED) == 1
    part.resume()
    assert part.get_mem_stat(nccl.NcclCommMemStat.GPU_MEM_SUSPENDED) == 0
    expect_working(part)
    destroy(part)


log = None if ON_NCCL else CallLog()
torch.cuda.set_device(GPU)
dist.init_process_group("gloo")
identity = [nccl.get_unique_id().as_bytes]
dist.broadcast_object_list(identity)
comm = nccl.Communicator.init(SIZE, RANK, nccl.UniqueId.from_bytes(identity[0]))
tests = [test for name, test in globals().items() if name.startswith("test_")]
with log.expecting_calls() if log else contextlib.nullcontext():
    for test in tests:
        test()
destroy(comm)
dist.destroy_process_group()
if RANK == 0:
    print(f"nccl4py {nccl.__version__}: {len(tests)} passed, 0 failed", flush=True)
if ON_NCCL:
    os._exit(0)
