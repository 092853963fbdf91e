"""The process group: PyTorch's method names, over plans and a link."""

import functools
import itertools
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from braid._register import NAME
from braid.torch import movements, reductions
from braid.torch.link import Link
from braid.torch.native import ANY_PEER
from braid.torch.plan import Plan
from braid.torch.work import Work

# One of PyTorch's option structs, or None for its defaults.
Options = Any
Tensors = list[Tensor]


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"Braid: a call takes one tensor from each rank, not {len(items)}")
    return items[0]


def _op(opts: Options) -> str:
    return "SUM" if opts is None else reductions.name_of(opts.reduceOp)


def _root(opts: Options) -> int:
    return 0 if opts is None else int(opts.rootRank)


def _waits(opts: Options) -> bool:
    return not getattr(opts, "asyncOp", True)


def _is_for_join() -> bool:
    """Whether the caller is DDP's join(), the one place in PyTorch that passes a work on to C++."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 8)
    return any(frame.f_code.co_name == "notify_join_context" for frame, _ in frames)


def _first_tensor(arguments: Any) -> Tensor | None:
    for argument in arguments:
        found = _first_tensor(argument) if isinstance(argument, list) else argument
        if isinstance(found, Tensor):
            return found
    return None


def _collective(lists: int, name: str = "") -> Callable[[Callable[..., Work]], Callable[..., dist.Work]]:
    """Keeps from a method the calls that are not for it. Its first `lists` arguments are lists."""

    def decorate(method: Callable[..., Work]) -> Callable[..., dist.Work]:
        @functools.wraps(method)
        def route(self: "ProcessGroupBraid", *arguments: Any, **named: Any) -> dist.Work:
            if len(arguments) < lists or any(type(argument) is not list for argument in arguments[:lists]):
                # PyTorch's shorthands, such as group.allreduce(tensor), which it calls back in full.
                return getattr(dist.ProcessGroup, name or method.__name__)(self, *arguments, **named)
            tensor = _first_tensor(arguments)
            if tensor is not None and tensor.is_cuda:
                return getattr(self._gpu_backend, name or method.__name__)(*arguments, **named)
            return method(self, *arguments, **named)

        return route

    return decorate


class ProcessGroupBraid(dist.ProcessGroup):  # type: ignore[misc]
    """PyTorch gives a group that is written in Python all devices, so this hands CUDA tensors to its NCCL backend."""

    # PyTorch asks these of what _get_backend() returns.
    supports_coalescing = False
    supports_splitting = False

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._store, self._rank, self._size = store, rank, size
        self._name = self._description = ""
        self._link = Link(store, rank, size, timeout)

    def allreduce(self, *arguments: Any, **named: Any) -> dist.Work:
        # A blocking call on a dense tensor needs no plan, which would cost more than a small sum does.
        match arguments:
            case [[tensor], dist.AllreduceOptions(asyncOp=False) as opts]:
                if how := reductions.plain(tensor, opts.reduceOp):
                    return self._link.all_reduce(tensor, *how)
        return self._planned_allreduce(*arguments, **named)

    @_collective(lists=1, name="allreduce")
    def _planned_allreduce(self, tensors: Tensors, opts: Options = None) -> dist.Work:
        plan, tensor = Plan(tensors), _only(tensors)
        if tensor.is_sparse:
            reductions.all_reduce_sparse(plan, tensor, _op(opts), self._entry_counts(tensor), self._rank)
        else:
            reductions.all_reduce(plan, tensor, _op(opts), self._size)
        if _waits(opts):
            return self._link.run(plan, True)
        work = self._link.run(plan, False)
        return work.for_cpp() if tensor.numel() == 1 and _is_for_join() else work

    @_collective(lists=1)
    def allreduce_coalesced(self, tensors: Tensors, opts: Options = None) -> Work:
        plan, op = Plan(tensors), _op(opts)
        for tensor in tensors:
            reductions.all_reduce(plan, tensor, op, self._size)
        return self._link.run(plan, _waits(opts))

    @_collective(lists=1)
    def reduce(self, tensors: Tensors, opts: Options = None) -> Work:
        plan, tensor, root = Plan(tensors), _only(tensors), _root(opts)
        reductions.reduce(plan, tensor if root == self._rank else None, tensor, _op(opts), root, self._size)
        return self._link.run(plan, _waits(opts))

    @_collective(lists=2)
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options = None) -> Work:
        plan = Plan(outputs)
        reductions.reduce_scatter(plan, _only(outputs), _only(inputs), _op(opts), self._rank, self._size)
        return self._link.run(plan, _waits(opts))

    @_collective(lists=0)
    def _reduce_scatter_base(self, output: Tensor, source: Tensor, opts: Options = None) -> dist.Work:
        return self.reduce_scatter_tensor_coalesced([output], [source], opts)

    @_collective(lists=2)
    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        plan = Plan(outputs)
        for output, source in zip(outputs, inputs, strict=True):
            reductions.reduce_scatter_single(plan, output, source, _op(opts), self._size)
        return self._link.run(plan, _waits(opts))

    @_collective(lists=1)
    def broadcast(self, tensors: Tensors, opts: Options = None) -> Work:
        plan = Plan(tensors)
        movements.broadcast(plan, _only(tensors), _root(opts), self._rank)
        return self._link.run(plan, _waits(opts))

    @_collective(lists=2)
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        plan = Plan(_only(outputs))
        movements.all_gather(plan, _only(outputs), _only(inputs), self._rank, self._size)
        return self._link.run(plan, _waits(opts))

    @_collective(lists=2)
    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        """`outputs` is by rank, then by input."""
        plan = Plan([output for of_rank in outputs for output in of_rank])
        for source, *of_input in zip(inputs, *outputs, strict=True):
            movements.all_gather(plan, of_input, source, self._rank, self._size)
        return self._link.run(plan, _waits(opts))

    @_collective(lists=0)
    def _allgather_base(self, output: Tensor, source: Tensor, opts: Options = None) -> dist.Work:
        return self.allgather_into_tensor_coalesced([output], [source], opts)

    @_collective(lists=2)
    def allgather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        plan = Plan(outputs)
        for output, source in zip(outputs, inputs, strict=True):
            movements.all_gather_single(plan, output, source, self._size)
        return self._link.run(plan, _waits(opts))

    @_collective(lists=2)
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        own = _only(outputs) if _root(opts) == self._rank else None
        plan = Plan(own or [])
        movements.gather(plan, own, _only(inputs), _root(opts), self._size)
        return self._link.run(plan, _waits(opts))

    @_collective(lists=0)
    def gather_single(self, output: Tensor, source: Tensor, opts: Options = None) -> Work:
        plan, root = Plan([output]), _root(opts)
        movements.gather_single(plan, output if root == self._rank else None, source, root, self._size)
        return self._link.run(plan, _waits(opts))

    @_collective(lists=2)
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options = None) -> Work:
        plan, root = Plan(outputs), _root(opts)
        movements.scatter(plan, _only(outputs), _only(inputs) if root == self._rank else None, root, self._size)
        return self._link.run(plan, _waits(opts))

    @_collective(lists=2)
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        plan = Plan(outputs)
        movements.all_to_all(plan, outputs, inputs, self._size)
        return self._link.run(plan, _waits(opts))

    @_collective(lists=0)
    def alltoall_base(
        self, output: Tensor, source: Tensor, output_rows: list[int], input_rows: list[int], opts: Options = None
    ) -> Work:
        plan = Plan([output])
        movements.all_to_all_single(plan, output, source, (output_rows, input_rows), self._size)
        return self._link.run(plan, _waits(opts))

    # Their names in later versions of PyTorch.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._link.post(True, _only(tensors), peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._link.post(False, _only(tensors), peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, ANY_PEER, tag)

    def barrier(self, opts: Options = None) -> Work:
        limit = getattr(opts, "timeout", None)  # PyTorch's value for none is negative.
        if _waits(opts) and limit is not None and limit > timedelta():
            return self.monitored_barrier(limit)
        return self._link.barrier(_waits(opts))

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> Work:
        """A timeout always names all the missing ranks."""
        usual = self._link.timeout
        self._link.set_timeout(timeout.total_seconds())
        work = self._link.barrier(True)
        self._link.set_timeout(usual)
        return work

    def _start_coalescing(self, device: torch.device) -> None:
        if device.type == "cuda":
            self._gpu_backend._start_coalescing()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self._gpu_backend._end_coalescing() if device.type == "cuda" else self._link.drain()

    def set_timeout(self, timeout: timedelta) -> None:
        self._link.set_timeout(timeout.total_seconds())

    def shutdown(self) -> None:
        self._link.close(abort=False)
        if "_gpu_backend" in vars(self):
            self._gpu_backend.shutdown()

    def abort(self) -> None:
        self._link.close(abort=True)
        if "_gpu_backend" in vars(self):
            self._gpu_backend.abort()

    def _entry_counts(self, sparse: Tensor) -> list[int]:
        counts = torch.empty(self._size, dtype=torch.int64, device="cpu")
        self._allgather_base(counts, torch.tensor([len(sparse.coalesce().values())], device="cpu")).wait()
        return list(counts.tolist())

    @functools.cached_property
    def _gpu_backend(self) -> Any:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=self._link.timeout)
        return dist.ProcessGroupNCCL(dist.PrefixStore("cuda/", self._store), self._rank, self._size, options)

    # What PyTorch's own groups keep in their backends.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> "ProcessGroupBraid":
        return self

    def get_group_store(self) -> dist.Store:
        return self._store
