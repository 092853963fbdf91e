"""NVIDIA's expert-parallel library, libnccl_ep.so from the package nccl-extensions, which is built on the device API.
Run it as `braid run -n 2 -- python3 nccl_ep_test.py`. It compiles kernels as it runs, so NCCL_HOME must lead to the
headers for which it was built. With --on-nccl it does not ask for proof that Braid answered."""

import contextlib
import os
import sys
from importlib.util import find_spec

import torch
import torch.distributed as dist
from proof import CallLog

if find_spec("nccl") is None or find_spec("nccl.ep") is None:
    print("[  SKIPPED ] nccl-extensions is not installed")
    sys.exit()

from nccl import ep
from nccl.ep.interop.torch import get_nccl_comm_from_group

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LOCAL_EXPERTS, TOKENS, HIDDEN, TOP_K = 4, 64, 2048, 2
EXPERTS = LOCAL_EXPERTS * SIZE
OWN_EXPERTS = range(RANK * LOCAL_EXPERTS, (RANK + 1) * LOCAL_EXPERTS)


def batch(rank):
    """A rank's tokens, and each token's experts and their weights. All sums of these are exact in bfloat16."""
    random = torch.Generator().manual_seed(rank)
    tokens = torch.randint(-4, 5, (TOKENS, HIDDEN), generator=random).bfloat16()
    experts = torch.rand(TOKENS, EXPERTS, generator=random).topk(TOP_K).indices
    return tokens.cuda(), experts.cuda(), torch.ones(TOKENS, TOP_K, device="cuda")


def new_group(algorithm, **more):
    sizes = {"num_experts": EXPERTS, "max_dispatch_tokens_per_rank": TOKENS, "max_token_bytes": 2 * HIDDEN}
    # Ranks may share a GPU, and all their blocks must fit it at once.
    return ep.Group.create(
        comm, ep.GroupConfig(algorithm=algorithm, max_num_sms=16, timeout_ns=10**10, **sizes, **more)
    )


def expect_combined(combined, tokens, experts):
    """Expert e multiplies a token by e + 1."""
    assert combined.equal(tokens * (experts + 1).sum(1, keepdim=True))


def test_low_latency():
    tokens, experts, weights = batch(RANK)
    group = new_group(ep.Algorithm.LOW_LATENCY)
    routing = ep.Tensor(experts)
    handle = group.create_handle(ep.Layout.EXPERT_MAJOR, routing, stream=0)
    for _ in range(3):
        received, combined = tokens.new_zeros(LOCAL_EXPERTS, SIZE * TOKENS, HIDDEN), torch.zeros_like(tokens)
        counts = torch.zeros(LOCAL_EXPERTS, dtype=torch.int32, device="cuda")
        handle.dispatch(
            ep.DispatchInputs(tokens=ep.Tensor(tokens)),
            ep.DispatchOutputs(tokens=ep.Tensor(received)),
            layout_info=ep.LayoutInfo(expert_counters=ep.Tensor(counts)),
            stream=0,
        )
        all_experts = torch.cat([batch(rank)[1] for rank in range(SIZE)])
        assert counts.tolist() == [(all_experts == expert).sum() for expert in OWN_EXPERTS]
        received *= torch.tensor(OWN_EXPERTS, device="cuda").view(-1, 1, 1) + 1
        outputs = ep.CombineOutputs(tokens=ep.Tensor(combined), topk_weights=ep.Tensor(weights))
        handle.combine(ep.CombineInputs(tokens=ep.Tensor(received)), outputs, stream=0)
        expect_combined(combined, tokens, experts)
    handle.destroy()
    group.destroy()


def test_high_throughput():
    tokens, experts, weights = batch(RANK)
    slots = SIZE * TOKENS
    group = new_group(ep.Algorithm.HIGH_THROUGHPUT, max_recv_tokens_per_rank=slots)
    routing = ep.Tensor(experts)
    handle = group.create_handle(ep.Layout.FLAT, routing, stream=0)
    for _ in range(3):
        received, combined = tokens.new_zeros(slots, HIDDEN), torch.zeros_like(tokens)
        local_experts, local_weights = experts.new_full((slots, TOP_K), -1), weights.new_zeros(slots, TOP_K)
        handle.dispatch(
            ep.DispatchInputs(tokens=ep.Tensor(tokens), topk_weights=ep.Tensor(weights)),
            ep.DispatchOutputs(
                tokens=ep.Tensor(received), topk_weights=ep.Tensor(local_weights), topk_idx=ep.Tensor(local_experts)
            ),
            stream=0,
        )
        received *= torch.where(local_experts >= 0, local_experts + OWN_EXPERTS[0] + 1, 0).sum(1, keepdim=True)
        inputs, outputs = ep.CombineInputs(tokens=ep.Tensor(received)), ep.CombineOutputs(tokens=ep.Tensor(combined))
        handle.combine(inputs, outputs, stream=0)
        expect_combined(combined, tokens, experts)
    handle.destroy()
    group.destroy()


log = None if "--on-nccl" in sys.argv else CallLog()
torch.cuda.set_device(RANK % torch.cuda.device_count())
dist.init_process_group("gloo")
comm = get_nccl_comm_from_group()
with log.expecting_calls() if log else contextlib.nullcontext():
    for test in (test_low_latency, test_high_throughput):
        test()
        if RANK == 0:
            print(f"NCCL EP {ep.get_lib_version()}: {test.__name__} passed")
comm.destroy()
dist.destroy_process_group()
