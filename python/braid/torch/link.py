"""A process group's communicators, from their rendezvous through PyTorch's store to the end of the process."""

import atexit
import math
import os
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from braid.torch.native import Communicator, Request, unique_id
from braid.torch.plan import BYTE, Plan
from braid.torch.work import Tracker, Work


def _meet(store: dist.Store, rank: int, size: int, timeout: timedelta) -> tuple[Communicator, Communicator]:
    """Two communicators. Ranks first wait for each other in the store, so that the group's timeout holds."""
    keys = [f"braid/{each}" for each in range(size)]  # Rank 0's holds the id.
    if rank > 0:
        store.set(keys[rank], "")
    awaited = range(1, size) if rank == 0 else [0]
    try:
        if awaited:
            store.wait([keys[each] for each in awaited], timeout)
    except RuntimeError as error:
        missing = ", ".join(str(each) for each in awaited if not store.check([keys[each]]))
        raise dist.DistBackendError(f"Braid: making a group timed out, with no word from rank {missing}") from error
    if rank == 0:
        store.set(keys[0], unique_id())
    first = Communicator.join(store.get(keys[0]), rank, size)
    try:
        # A later group may get this one's name, but cannot start before rank 0 has taken part in the split.
        for key in keys if rank == 0 else ():
            store.delete_key(key)
        return first, first.duplicate()
    except BaseException:
        first.close(abort=True)
        raise


class Link:
    """Collectives run in order on one communicator. Messages, which may overtake them, have another."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._collectives, self._messages = _meet(store, rank, size, timeout)
        self._process = os.getpid()
        self._calls = Tracker(in_order=True)
        self._posts = Tracker(in_order=False)
        self._posting = threading.Lock()
        self._ended = Work(Plan([]), None, self._calls)
        self._token = torch.zeros(1, dtype=torch.uint8, device="cpu")
        atexit.register(self._leave)
        self.set_timeout(timeout.total_seconds())
        self.barrier(True)  # The first call makes the queue, which two threads must not do at once.

    def set_timeout(self, seconds: float) -> None:
        """PyTorch always gives one, so it must not undo a shorter BRAID_TIMEOUT. Init has checked that variable."""
        setting = os.environ.get("BRAID_TIMEOUT", "").strip().lower()
        limits = (seconds, 0.0 if setting in ("", "off") else float(setting))
        self.timeout = min((limit for limit in limits if limit > 0), default=0.0)
        self._collectives.set_timeout(self.timeout)

    def run(self, plan: Plan, wait: bool) -> Work:
        if wait:
            self._collectives.run(plan.calls, None)
            self._calls.reap()
            plan.finish()
            return self._ended
        self._calls.reap()
        request = Request()
        work = Work(plan, request, self._calls)
        self._collectives.run(plan.calls, request)
        self._calls.add(work)
        return work

    def drain(self) -> Work:
        """Waits for all collectives."""
        self._calls.drain()
        return self._ended

    def all_reduce(self, tensor: Tensor, kind: int, op: int) -> Work:
        """Blocks. The tensor must be dense."""
        address = tensor.data_ptr()
        self._collectives.run([("ncclAllReduce", (address, address, tensor.numel(), kind, op))], None)
        self._calls.reap()
        return self._ended

    def barrier(self, wait: bool) -> Work:
        plan = Plan([])
        address = plan.read(self._token)
        plan.add("ncclAllReduce", address, address, 1, BYTE, 0)
        return self.run(plan, wait)

    def post(self, sends: bool, tensor: Tensor, peer: int, tag: int) -> Work:
        self._posts.reap()
        plan = Plan([tensor])
        address = plan.read(tensor) if sends else plan.write(tensor)
        with self._posting:
            request = self._messages.post(sends, address, tensor.nbytes, peer, tag)
        # A receive may be posted long ahead, so the timeout counts from the wait.
        work = Work(plan, request, self._posts, self.timeout or math.inf)
        self._posts.add(work)
        return work

    def close(self, abort: bool) -> None:
        """Unless it aborts, it lets the collectives end first. It may be called again."""
        atexit.unregister(self._leave)
        self._collectives.close(abort)
        self._messages.close(abort)
        self._calls.close()
        self._posts.close()

    def _leave(self) -> None:
        """No call may go on once the interpreter frees tensors, and the exit must wait for no peer."""
        if os.getpid() == self._process:
            self.close(abort=self._calls.reap())
