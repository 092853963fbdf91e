"""Overlap, messages, sub-groups and failures."""

import ctypes
import os
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from job import Case, on_ranks

LARGE = 1 << 21


def meet(name):
    """A barrier that does not use the backend."""
    store = dist.distributed_c10d._get_default_store()
    store.set(f"{name}/{dist.get_rank()}", "")
    store.wait([f"{name}/{rank}" for rank in range(dist.get_world_size())])


class Overlap(Case):
    @on_ranks(2)
    def test_a_call_returns_at_once_and_ends_unattended(self, rank, size):
        tensor = torch.ones(LARGE)
        if rank == 1:
            meet("issued")
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            self.assertFalse(work.is_completed())
            meet("issued")
        while tensor.min() < 2:
            time.sleep(0.001)
        self.assertIs(work.get_future().wait()[0], tensor)
        self.assertTrue(work.is_completed())

    @on_ranks(3)
    def test_ranks_may_differ_in_waiting(self, rank, size):
        tensors = [torch.full((1 + i % 7,), float(i)) for i in range(300)]
        works = [dist.all_reduce(tensor, async_op=i % (1 + 20 * rank) != 0) for i, tensor in enumerate(tensors)]
        for work in filter(None, works):
            work.wait()
        self.assertEqual([tensor.unique().item() for tensor in tensors], [3 * i for i in range(300)])

    @on_ranks(2)
    def test_a_callback_may_make_a_call_and_wait_for_it(self, rank, size):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        if rank == 1:
            meet("chained")
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
        if rank == 0:
            meet("chained")
        self.assertEqual(future.wait().item(), 4)


class Messages(Case):
    @on_ranks(3)
    def test_all_send_before_any_receives(self, rank, size):
        got = torch.empty(2, LARGE // 2).T
        sent = torch.arange(LARGE).view(-1, 2)
        ring = [
            dist.P2POp(dist.isend, (sent + rank).float(), (rank + 1) % size),
            dist.P2POp(dist.irecv, got, (rank - 1) % size),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        self.same(got, sent + (rank - 1) % size)

    @on_ranks(2)
    def test_a_receive_stays_posted_across_collectives(self, rank, size):
        tensor = torch.full((LARGE,), rank)
        work = dist.irecv(tensor, 1) if rank == 0 else None
        dist.all_to_all_single(swapped := torch.empty(2), torch.tensor([rank, rank + 0.5]), [1, 1], [1, 1])
        if rank == 1:
            dist.send(tensor, 0)
        dist.barrier()
        if work:
            work.wait()
        self.assertEqual((tensor.unique().item(), swapped.tolist()), (1, [rank / 2, 1 + rank / 2]))

    @on_ranks(3)
    def test_tags_any_source_and_objects(self, rank, size):
        if rank > 0:
            for tag in (1, 2):
                dist.send(torch.tensor([10 * rank + tag]), 0, tag=tag)
            dist.send_object_list([{"from": rank}], 0)
            return
        for tag in (2, 2, 1, 1):
            source = dist.recv(number := torch.tensor([0]), tag=tag)
            self.assertEqual(number.item(), 10 * source + tag)
        for source in (2, 1):
            dist.recv_object_list(got := [None], source)
            self.assertEqual(got, [{"from": source}])


class Groups(Case):
    @on_ranks(4)
    def test_sub_groups_beside_gloo(self, rank, size):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        odd, gloo = dist.new_group([1, 3]), dist.new_group(backend="gloo")
        half, _ = dist.new_subgroups(2)
        self.assertEqual((dist.get_backend(half), half.name()), ("braid", "braid"))
        for group, total in [(half, 1 + rank // 2 * 4), (gloo, 6)] + [(odd, 4)] * (rank % 2):
            dist.all_reduce(number := torch.tensor(rank), group=group)
            self.assertEqual(number.item(), total)
        if rank % 2:
            dist.broadcast(number := torch.tensor(rank), 3, group=odd)
            self.assertEqual(number.item(), 3)

    @on_ranks(4)
    def test_a_group_over_two_hosts(self, rank, size):
        os.environ.update(NCCL_HOSTID=str(rank // 2), NCCL_SOCKET_IFNAME="lo")
        group = dist.new_group()
        sent, got = torch.full((LARGE,), rank), torch.empty(LARGE, dtype=torch.int64)
        sending = dist.isend(sent, (rank + 2) % size, group)
        tensors = [torch.tensor(i) for i in range(100)]
        for work in [dist.all_reduce(tensor, group=group, async_op=True) for tensor in tensors]:
            work.wait()
        source = dist.recv(got, group=group)
        sending.wait()
        self.assertEqual([source, got.unique().item()], [(rank + 2) % size] * 2)
        self.assertEqual(tensors, [size * i for i in range(100)])

    @on_ranks(2)
    def test_a_group_leaves_nothing_behind_and_its_store_serves_again(self, rank, size):
        store, held = dist.distributed_c10d._get_default_store(), []
        for _ in range(4):
            group = dist.group.WORLD
            dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
            dist.destroy_process_group()
            self.assertRaisesRegex(RuntimeError, "was destroyed", group.allreduce, [torch.ones(1)])
            held.append(threading.active_count())
            dist.init_process_group("braid", store=store, rank=rank, world_size=size)
        self.assertEqual(held, [1] * 4)

    @on_ranks(2, backend="cpu:braid,cuda:nccl")
    def test_it_leaves_pytorchs_nccl_and_the_gpu_alone(self, rank, size):
        dist.all_reduce(number := torch.ones(1))
        self.assertEqual(number.item(), 2)
        self.assertFalse(torch.cuda.is_initialized())
        self.assertFalse(hasattr(ctypes.CDLL(None), "braidGetVersionString"))
        if dist.is_nccl_available():
            self.assertFalse(hasattr(ctypes.CDLL("libnccl.so.2"), "braidGetVersionString"))


class Failures(Case):
    @on_ranks(2)
    def test_a_mismatch_is_an_exception_everywhere(self, rank, size):
        work = dist.all_reduce(torch.ones(5 + rank), async_op=True)
        for attempt in (work.get_future().wait, work.wait, dist.barrier):
            self.assertRaisesRegex(RuntimeError, r"Braid: .*call \d+ differs.*AllReduce\(count=", attempt)
        self.assertFalse(work.is_success())

    @on_ranks(3)
    def test_a_dead_rank_is_named(self, rank, size):
        meet("ready")
        if rank == 2:
            os._exit(0)
        self.assertRaisesRegex(dist.DistBackendError, "rank 2", dist.all_reduce, torch.ones(1))
        self.assertRaisesRegex(dist.DistBackendError, "rank 2", dist.recv, torch.ones(1), 2)

    @on_ranks(2)
    def test_a_timeout_names_the_late_rank(self, rank, size):
        if rank == 0:
            dist.group.WORLD.set_timeout(timedelta(seconds=0.3))
            self.assertRaisesRegex(RuntimeError, "timed out", dist.recv, torch.ones(1), 1)
            self.assertRaisesRegex(RuntimeError, "rank 1", dist.all_reduce, torch.ones(1))
        meet("over")

    @on_ranks(2)
    def test_a_shorter_braid_timeout_holds_and_a_missing_member_is_named(self, rank, size):
        os.environ["BRAID_TIMEOUT"] = "2"
        group = dist.new_group()
        if rank == 0:
            self.assertRaisesRegex(RuntimeError, "rank 1", dist.barrier, group)
            self.assertRaisesRegex(RuntimeError, "no word from rank 1", dist.new_group, timeout=timedelta(seconds=0.1))
        meet("over")

    @on_ranks(2)
    def test_a_wait_can_give_up_and_an_abort_ends_the_call(self, rank, size):
        if rank == 0:
            work = dist.barrier(async_op=True)
            self.assertRaisesRegex(RuntimeError, "timed out", work.wait, timedelta(milliseconds=20))
            threading.Timer(0.05, dist.group.WORLD.abort).start()
            self.assertRaisesRegex(RuntimeError, "aborted", work.wait)
        meet("over")
