"""Calls in progress, as PyTorch sees them."""

import math
import queue
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from braid.torch.native import Request
from braid.torch.plan import Plan


class Work(dist.Work):  # type: ignore[misc]
    """The library's own thread moves the data. The plan's last steps fall to whoever first sees the end."""

    def __init__(self, plan: Plan, request: Request | None, tracker: "Tracker", patience: float = math.inf) -> None:
        super().__init__()
        self._plan = plan
        self._request = request
        self._tracker = tracker
        self._patience = patience
        self._lock = threading.Lock()
        self._has_ended = request is None
        self._error: Exception | None = None
        self._future: Future | None = None

    def is_completed(self) -> bool:
        return self._has_ended or self._conclude(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else self._patience
        if not self._has_ended and not self._conclude(seconds):
            raise dist.DistBackendError(f"Braid: the call timed out: it has not ended after {seconds:g} s")
        if self._error is not None:
            raise self._error
        return True

    def is_success(self) -> bool:
        return self.is_completed() and self._error is None

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._plan.results

    def source_rank(self) -> int:
        self.wait()
        return -1 if self._request is None else self._request.peer()

    _source_rank = source_rank

    def get_future(self) -> Future:
        if self._future is None:
            # Only an exception from a callback reaches PyTorch's C++ as an error, and not as a value.
            trigger = torch.futures.Future()
            self._future = trigger.then(lambda _: self.result())
            if self.is_completed():
                trigger.set_result(None)
            else:
                self._tracker.fire(trigger)
        return self._future

    def for_cpp(self) -> dist.Work:
        """A slower twin that C++ can keep, and ask for its result. It could do neither with a Python object."""
        return torch._C._distributed_c10d._create_work_from_future(self.get_future())

    def _conclude(self, seconds: float | None) -> bool:
        """Returns whether the call has ended. With None it only looks, which lets fusion go on waiting."""
        assert self._request is not None
        error: Exception | None = None
        try:
            if not (self._request.test() if seconds is None else self._request.wait(seconds)):
                return False
        except dist.DistBackendError as failure:
            error = failure
        with self._lock:
            if not self._has_ended:
                self._error = error or self._finish()
                self._plan.release()
                self._has_ended = True
        return True

    def _finish(self) -> Exception | None:
        try:
            self._plan.finish()
        except RuntimeError as error:
            return error
        return None


class Tracker:
    """Keeps works, and so their tensors, alive until they have ended, and completes their futures."""

    def __init__(self, in_order: bool) -> None:
        self._in_order = in_order
        self._works: deque[Work] = deque()
        self._reaping = threading.Lock()
        self._triggers: queue.SimpleQueue[Future | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def add(self, work: Work) -> None:
        self._works.append(work)

    def reap(self) -> bool:
        """Returns whether any work is left. Its cost does not grow with their number."""
        works = self._works
        if works and self._reaping.acquire(blocking=False):
            try:
                while works and works[0].is_completed():
                    works.popleft()
                if not self._in_order:
                    works.rotate(-1)
            finally:
                self._reaping.release()
        return bool(works)

    def drain(self) -> None:
        for work in list(self._works):
            work.wait()

    def fire(self, trigger: Future) -> None:
        """Completes the future, whose callback waits for a work, where that holds up no other."""
        if threading.current_thread() in self._threads:
            trigger.set_result(None)  # A callback has made the call, and may go on to wait for it.
        elif not self._in_order:
            self._start(lambda: trigger.set_result(None))
        else:
            self._triggers.put(trigger)
            if not self._threads:
                self._start(self._serve)

    def close(self) -> None:
        """Needs the communicator closed, which ends every work."""
        self._works = deque(work for work in list(self._works) if not work.is_completed())
        self._triggers.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _start(self, body: Callable[[], object]) -> None:
        thread = threading.Thread(target=body, name="braid-futures", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def _serve(self) -> None:
        while (trigger := self._triggers.get()) is not None:
            trigger.set_result(None)
            del trigger  # It must not keep a result alive while the thread waits.
