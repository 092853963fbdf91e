"""Runs a test method on several ranks. They are forked, since importing PyTorch takes longer than any test."""

import faulthandler
import functools
import os
import sys
import tempfile
import traceback
import unittest
from datetime import timedelta

import torch
import torch.distributed as dist

import braid.torch  # noqa: F401

LIMIT = 120


def _run_rank(body, folder, rank, size, backend):
    faulthandler.dump_traceback_later(2 * LIMIT, exit=True)
    status = 1
    try:
        torch.set_num_threads(1)
        store = dist.FileStore(f"{folder}/store")
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=LIMIT))
        body(rank, size)
        if dist.is_initialized():
            dist.destroy_process_group()
        status = 0
    except BaseException:
        print(f"rank {rank}: {traceback.format_exc()}", file=sys.stderr, flush=True)
    finally:
        os._exit(status)


def on_ranks(size, backend="braid"):
    def decorate(method):
        @functools.wraps(method)
        def test(self):
            with tempfile.TemporaryDirectory() as folder:
                body = functools.partial(method, self)
                children = [os.fork() or _run_rank(body, folder, rank, size, backend) for rank in range(size)]
                self.assertEqual([os.waitpid(child, 0)[1] for child in children], [0] * size)

        return test

    return decorate


class Case(unittest.TestCase):
    def same(self, actual, expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)
