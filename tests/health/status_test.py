"""`braid status`, real signals, and what tracing tools read. Every rank is this file, run with its script."""

import ctypes
import fcntl
import json
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

BUILD = Path(os.environ["BRAID_TEST_BUILD"]).resolve()
BRAID = str(BUILD / "bin/braid")
FLOAT32, SUM = 7, 0
NOBODY = 65534


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def run_rank(rank, ranks):
    """Takes one command a line, and answers each with its result."""
    nccl = ctypes.CDLL(str(BUILD / "lib/libnccl.so.2"))
    nccl.ncclGetLastError.restype = ctypes.c_char_p
    unique, comm = UniqueId(), ctypes.c_void_p()
    if rank == 0:
        nccl.ncclGetUniqueId(ctypes.byref(unique))
        print(bytes(unique).hex(), flush=True)
    unique = UniqueId.from_buffer_copy(bytes.fromhex(input()))
    print(nccl.ncclCommInitRank(ctypes.byref(comm), ranks, unique, rank), flush=True)
    for line in sys.stdin:
        name, count, *peer = line.split()
        data, size = (ctypes.c_float * int(count))(), ctypes.c_size_t(int(count))
        if name == "sum":
            result = nccl.ncclAllReduce(data, data, size, FLOAT32, SUM, comm, None)
        elif name.startswith("ncclComm"):
            result = getattr(nccl, name)(comm, int(count))
        elif name == "window":
            exposed, window = data, ctypes.c_void_p()
            result = nccl.ncclCommWindowRegister(
                comm, exposed, ctypes.c_size_t(4 * size.value), ctypes.byref(window), 0
            )
        elif name == "put":
            result = nccl.ncclPutSignal(
                data, size, FLOAT32, int(peer[0]), window, ctypes.c_size_t(0), 0, 0, 0, comm, None
            )
        elif name == "wait":
            result = nccl.ncclWaitSignal(1, (ctypes.c_int * 4)(int(count), int(peer[0]), 0, 0), comm, None)
        else:
            result = getattr(nccl, name)(data, size, FLOAT32, int(peer[0]), comm, None)
        print(result, nccl.ncclGetLastError(None).decode(), flush=True)


def repeat(ask, holds):
    """Returns the first answer that holds. Waits are sampled, and on a busy machine a rank may answer too late."""
    deadline = time.monotonic() + 60
    while not holds(answer := ask()):
        assert time.monotonic() < deadline, answer
        time.sleep(0.05)
    return answer


class Job:
    def __init__(self, ranks, **environment):
        self.ranks = [
            subprocess.Popen(
                [sys.executable, __file__, "--rank", str(rank), str(ranks)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                bufsize=1,
                env={**os.environ, "BRAID_DEVICE": "cpu", **environment},
            )
            for rank in range(ranks)
        ]
        self.everyone = range(ranks)

    def __enter__(self):
        self.tell(self.everyone, self.hear([0])[0])
        assert set(self.hear(self.everyone)) == {"0"}
        return self

    def __exit__(self, *_):
        for process in self.ranks:
            if process.returncode is None:
                process.kill()
                process.communicate()

    def tell(self, ranks, line):
        for rank in ranks:
            print(line, file=self.ranks[rank].stdin)

    def hear(self, ranks):
        return [self.ranks[rank].stdout.readline().strip() for rank in ranks]

    def sum(self, count):
        self.tell(self.everyone, f"sum {count}")
        assert set(self.hear(self.everyone)) == {"0"}

    def finish(self):
        """Lets the ranks exit without destroying their communicator, and returns their standard error."""
        return "".join(process.communicate(timeout=60)[1] for process in self.ranks)

    def status(self, *options, through=(0,)):
        pids = [word for rank in through for word in ("--pid", str(self.ranks[rank].pid))]
        return subprocess.run([BRAID, "status", *pids, *options], capture_output=True, text=True, check=True).stdout

    def status_once(self, holds, through=(0,), stopped=()):
        def is_whole(job):
            heard = [rank["rank"] for rank in job["ranks"] if rank["state"] != "no answer"]
            return heard == [rank for rank in self.everyone if rank not in stopped]

        def ask():
            (job,) = json.loads(self.status("--json", through=through))["jobs"]
            return job

        return repeat(ask, lambda job: is_whole(job) and holds(job))

    def expect_status(self, pattern, through=(0,)):
        repeat(lambda: self.status(through=through), lambda text: re.search(pattern, text))


class StatusTest(unittest.TestCase):
    def test_one_rank_shows_the_whole_job_and_who_lags(self):
        with Job(3) as job:
            job.sum(1000)
            job.tell([0, 1], "sum 5120")

            def both_wait_in_call_2(seen):
                # Waits are sampled, so one from the first call may still show.
                return all({wait["call"] for wait in seen["ranks"][rank].get("waits", [])} == {2} for rank in (0, 1))

            seen = job.status_once(both_wait_in_call_2, through=[1])
            self.assertEqual(seen["lagging"], [2])
            self.assertEqual([rank["pid"] for rank in seen["ranks"]], [process.pid for process in job.ranks])
            self.assertEqual([rank["last_call"] for rank in seen["ranks"]], [2, 2, 1])
            self.assertEqual(
                seen["ranks"][0]["calls"][-1], {"number": 2, "call": "AllReduce(count=5120, float32, sum)"}
            )
            job.expect_status(r"3 ranks, at call 2; rank 2 lags\n.*in call 2 for data from rank")
            job.tell([2], "sum 5120")
            self.assertEqual(job.hear(job.everyone), ["0"] * 3)
            job.expect_status("no rank lags")

    def test_a_rank_shows_no_wait_once_its_call_has_ended(self):
        with Job(2) as job:
            for count in (4, 1_000_000):
                job.tell([0], f"sum {count}")
                job.status_once(lambda seen: seen["ranks"][0]["waits"])
                job.tell([1], f"sum {count}")
                self.assertEqual(job.hear(job.everyone), ["0", "0"])
                self.assertEqual([rank["waits"] for rank in job.status_once(lambda _: True)["ranks"]], [[], []])

    def test_a_suspend_shows_in_the_status_and_the_trace(self):
        with tempfile.TemporaryDirectory() as folder, Job(2, BRAID_TRACE=f"{folder}/trace.json") as job:
            job.tell([0], "ncclCommSuspend 1")
            self.assertEqual(job.status_once(lambda seen: seen["ranks"][0]["waits"])["lagging"], [1])
            job.expect_status("for all ranks to meet in ncclCommSuspend")
            job.tell([1], "ncclCommSuspend 1")
            self.assertEqual(job.hear(job.everyone), ["0", "0"])
            self.assertEqual([rank["state"] for rank in job.status_once(lambda _: True)["ranks"]], ["suspended"] * 2)
            job.tell(job.everyone, "ncclCommResume 0")
            self.assertEqual(job.hear(job.everyone), ["0", "0"])
            self.assertEqual([rank["state"] for rank in job.status_once(lambda _: True)["ranks"]], ["running"] * 2)
            job.finish()
            names = re.findall(r'"name":"(Comm\w+)"', Path(folder, "trace.json").read_text())
            self.assertEqual(sorted(names), ["CommResume"] * 2 + ["CommSuspend"] * 2)

    def test_puts_and_waits_for_signals_show(self):
        with Job(2) as job:
            job.tell(job.everyone, "window 100")
            self.assertEqual(job.hear(job.everyone), ["0", "0"])
            job.tell([0], "wait 2 1")
            job.tell([1], "put 100 0")
            self.assertEqual(job.hear([1]), ["0"])
            seen = job.status_once(lambda seen: "signal" in [wait["for"] for wait in seen["ranks"][0]["waits"]])
            self.assertEqual(seen["ranks"][0]["waits"][0]["peer"], 1)
            calls = [rank["transfers"][-1]["call"] for rank in seen["ranks"]]
            self.assertEqual(calls, ["WaitSignal(count=2, peer=1)", "PutSignal(count=100, float32, peer=0)"])
            self.assertEqual(seen["ranks"][1]["links"][0]["bytes"], 400)
            job.tell([1], "put 1 0")
            self.assertEqual(job.hear(job.everyone), ["0", "0"])

    def test_links_show_bytes_and_waits_for_credits(self):
        with Job(2) as job:
            job.tell([0], "ncclSend 4000000 1")
            seen = job.status_once(lambda seen: any(wait["seconds"] > 0.3 for wait in seen["ranks"][0]["waits"]))
            self.assertEqual(seen["lagging"], [1])
            job.tell([1], "ncclRecv 4000000 0")
            self.assertEqual(job.hear(job.everyone), ["0", "0"])
            (link,) = job.status_once(lambda _: True)["ranks"][0]["links"]
            self.assertEqual((link["to"], link["bytes"]), (1, 16_000_000))
            self.assertGreater(link["credit_wait_seconds"], 0.25)
            job.expect_status(re.escape("message 1: Recv(count=4000000, float32, peer=0)"))

    def test_a_stopped_rank_lags_and_a_killed_one_is_named(self):
        with Job(3, BRAID_STALL_WARN="0.3") as job:
            job.ranks[0].send_signal(signal.SIGSTOP)
            os.waitpid(job.ranks[0].pid, os.WUNTRACED)
            job.tell([1, 2], "sum 4")
            self.assertIn("no rank on this host answers", job.status())
            seen = job.status_once(
                lambda seen: any(wait["seconds"] > 2 for wait in seen["ranks"][1]["waits"]),
                through=job.everyone,
                stopped=[0],
            )
            self.assertEqual((seen["lagging"], seen["ranks"][0]["state"]), ([0], "no answer"))
            job.ranks[0].kill()
            for answer in job.hear([1, 2]):
                self.assertRegex(
                    answer, rf"^6 .*rank 0 \(host {re.escape(socket.gethostname())}, process {job.ranks[0].pid}\) died"
                )
            job.expect_status(r"rank 0 \(.*\) died or exited\n.*has failed", through=[1])
            self.assertEqual(job.finish().count("is stalled"), 1, "the report needs no NCCL_DEBUG")

    def test_jobs_are_found_unasked_and_only_by_their_user(self):
        """In a network of its own, where this test's jobs are the only ones."""
        isolate = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
        if subprocess.run([*isolate, "true"], capture_output=True, check=False).returncode != 0:
            self.skipTest("this user may not make a network namespace")
        subprocess.run([*isolate, sys.executable, __file__, "--isolated"], check=True, timeout=120)

    def test_the_timeline_is_json_even_if_ranks_just_exit(self):
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(2):
                with Job(2, BRAID_TRACE=f"{folder}/run.json") as job:
                    job.sum(5120)
                    job.finish()
            calls = [event for event in json.loads(Path(folder, "run.json").read_text()) if event["ph"] == "X"]
            self.assertEqual(len({(call["pid"], call["tid"]) for call in calls}), 4, "a second run adds to the first")
            for call in calls:
                self.assertEqual((call["name"], call["args"]["bytes"]), ("AllReduce", 20480))
                self.assertGreater(call["dur"], 0)
                self.assertAlmostEqual(call["ts"] / 1e6, time.time(), delta=600)

    def test_a_profiler_sees_each_call(self):
        listener = BUILD / "lib/libnvtx_listener.so"
        if not listener.exists():
            self.skipTest("NVTX comes with CUDA, which this build lacks")
        with Job(1, NVTX_INJECTION64_PATH=str(listener)) as job:
            job.sum(8)
            self.assertEqual(job.finish(), "push ncclAllReduce(count=8, float32, sum)\npop\n")


def first_bytes_as(user, name):
    """What the status socket of one of this test's ranks sends to that user."""
    os.seteuid(user)
    try:
        with socket.socket(socket.AF_UNIX) as caller:
            caller.connect("\0" + name)
            return caller.recv(4)
    finally:
        os.seteuid(0)


def run_isolated():

    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP

    def sizes():
        jobs = json.loads(subprocess.check_output([BRAID, "status", "--json"]))["jobs"]
        return sorted(len(job["ranks"]) for job in jobs)

    assert subprocess.check_output([BRAID, "status"], text=True) == "No running job was found.\n"
    with Job(2), Job(1):
        repeat(sizes, lambda found: found == [1, 2])
        name = re.findall(r"@(braid-status/\S+)", Path("/proc/net/unix").read_text())[0]
        assert len(first_bytes_as(0, name)) == 4
        # A user namespace has only one user.
        if int(Path("/proc/self/uid_map").read_text().split()[2]) > NOBODY:
            assert first_bytes_as(NOBODY, name) == b""
    assert sizes() == []


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        run_rank(int(sys.argv[2]), int(sys.argv[3]))
    elif sys.argv[1:2] == ["--isolated"]:
        run_isolated()
    else:
        unittest.main()
