"""Runs the distributed_test.py of PyTorch's wheel on the backend "gloo", or on $BACKEND. Arguments are unittest's.

    python tests/python/upstream.py -v                        # on Gloo
    braid run --gloo -- python tests/python/upstream.py -v    # on Braid

It needs numpy and expecttest, and takes too long for CI. With SHARD=2/5 it runs every fifth test, from number 2.
"""

import functools
import multiprocessing
import os

os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
os.environ.setdefault("BACKEND", "gloo")
os.environ.setdefault("WORLD_SIZE", "4")

# The suite reads those variables as it is imported.
import unittest

import torch._dynamo  # noqa: F401
from torch.testing._internal.distributed import distributed_test


def run_rank(environment, target, *arguments, **keywords):
    os.environ.update(environment)
    target(*arguments, **keywords)


def new_rank(target, **keywords):
    """Ranks are forked, since importing PyTorch in each would take longer than the tests do. This process has started
    CUDA if it uses it, and so must leave the forking to a server. That lacks the variables which a test has set."""
    context = multiprocessing.get_context("fork" if os.environ["BACKEND"] == "gloo" else "forkserver")
    return context.Process(target=functools.partial(run_rank, dict(os.environ), target), **keywords)


class Upstream(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(new_rank)


def load_tests(loader, tests, pattern):
    first, step = map(int, os.environ.get("SHARD", "0/1").split("/"))
    return unittest.TestSuite(list(loader.loadTestsFromTestCase(Upstream))[first::step])


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["torch._dynamo"])
    unittest.main()
