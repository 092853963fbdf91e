"""`braid run --mps`, with a script in the place of the daemon's control program."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

from launching import BUILD, ENVIRONMENT, braid_run, command

CONTROL = """#!/bin/sh
echo "${1:-$(cat)} $CUDA_MPS_PIPE_DIRECTORY ${CUDA_VISIBLE_DEVICES-all} ${LD_PRELOAD-none}" >>"$LOG"
test -d "$CUDA_MPS_PIPE_DIRECTORY" && test -z "$FAILS"
"""
SHOW = "sh", "-c", 'echo "job ${CUDA_MPS_PIPE_DIRECTORY-none} ${CUDA_VISIBLE_DEVICES-all} $BRAID_VIRTUAL_GPUS" >>"$LOG"'
needs_cuda = unittest.skipUnless((BUILD / "lib/libbraid_virtual_gpus.so").exists(), "the build has no CUDA")


class Mps(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        self.control = self.folder / "nvidia-cuda-mps-control"
        self.control.write_text(CONTROL)
        self.control.chmod(0o755)
        for tool in ("sh", "cat", "timeout", "sleep", "printenv"):
            (self.folder / tool).symlink_to(shutil.which(tool))
        self.log = self.folder / "log"
        self.environment = {"PATH": str(self.folder), "TMPDIR": str(self.folder), "LOG": str(self.log)}

    def run_with(self, *words, **environment):
        self.log.write_text("")
        return braid_run(*words, **self.environment, **environment)

    def lines(self):
        return [line.split() for line in self.log.read_text().splitlines()]

    def assert_events(self, *events):
        deadline = time.monotonic() + 60
        while list(self.folder.glob("braid-mps-*")):
            self.assertLess(time.monotonic(), deadline, "the daemon's folder is still there")
            time.sleep(0.01)
        self.assertEqual([line[0] for line in self.lines()], list(events))

    def test_the_command_runs_between_the_daemons_start_and_end(self):
        for options, jobs in [([], 1), (["-n", 2], 2)]:
            self.assertEqual(self.run_with("--mps", *options, "--", *SHOW).returncode, 0)
            self.assert_events("-d", *["job"] * jobs, "quit")
            self.assertEqual(len({line[1] for line in self.lines()}), 1)
            self.assertEqual(self.lines()[0][3], "none")

    def test_it_ends_after_a_failure(self):
        for words, status in [(["sh", "-c", "exit 7"], 7), (["sh", "-c", "kill -9 $$"], 137), (["no-such"], 127)]:
            result = self.run_with("--mps", "--", *words)
            self.assertEqual(result.returncode, status)
            self.assertNotIn("rank", result.stderr)
            self.assert_events("-d", "quit")

    def test_it_ends_after_a_signal(self):
        words = command("--mps", "--", "sh", "-c", "echo; exec sleep 200")
        options = {"env": ENVIRONMENT | self.environment, "stdout": subprocess.PIPE, "start_new_session": True}
        for send, number in [(os.kill, signal.SIGTERM), (os.kill, signal.SIGKILL), (os.killpg, signal.SIGKILL)]:
            self.log.write_text("")
            with subprocess.Popen(words, **options) as job:
                job.stdout.readline()
                send(job.pid, number)
                self.assertIn(job.wait(60), (128 + number, -number))
                self.assert_events("-d", "quit")

    def test_no_command_runs_without_the_daemon_that_was_asked_for(self):
        result = self.run_with("--mps", "--", *SHOW, FAILS="1")
        self.assertEqual(result.returncode, 1)
        self.assertIn("cannot start MPS", result.stderr)
        self.assert_events("-d")
        self.control.unlink()
        self.assertIn("is not on PATH", self.run_with("--mps", "--", *SHOW).stderr)
        self.assert_events()

    def test_the_command_knows_gpus_by_the_daemons_numbers(self):
        for given, seen in [("3,1", "0,1"), ("GPU-12ab", "GPU-12ab"), ("2,3,-1,4", "0,1"), ("GPU-1,3", "GPU-1,1")]:
            self.run_with("--mps", "--", *SHOW, CUDA_VISIBLE_DEVICES=given)
            self.assertEqual([line[2] for line in self.lines()], [given, seen, given])
        self.run_with("--mps", "--", *SHOW, CUDA_VISIBLE_DEVICES="2, 3")
        self.assertEqual(self.lines()[1][2], "0,1")

    def test_a_few_ranks_get_as_many_hardware_queues_as_without_mps(self):
        def queues(*options, **environment):
            show = "printenv", "CUDA_DEVICE_MAX_CONNECTIONS"
            return set(self.run_with(*options, "--", *show, **environment).stdout.split())

        self.assertEqual(queues("--mps", "-n", 8), {"8"})
        self.assertEqual(queues("--mps", "-n", 2, CUDA_DEVICE_MAX_CONNECTIONS="1"), {"1"})
        for options in [("--mps", "-n", 9), ("--mps",), ("-n", 2)]:
            self.assertEqual(queues(*options), set())

    def test_nccl_can_be_kept(self):
        self.assertEqual(self.run_with("--mps", "--keep-nccl", "--", "printenv", "LD_PRELOAD").stdout, "")
        self.assertIn("libnccl", self.run_with("--mps", "--", "printenv", "LD_PRELOAD").stdout)

    @needs_cuda
    def test_virtual_gpus_get_a_daemon_for_their_real_gpu(self):
        self.run_with("--gpus", 3, "--", *SHOW, CUDA_VISIBLE_DEVICES="1,0")
        self.assertEqual([line[2:] for line in self.lines()], [["1", "none"], ["all", "3,1,0"], ["1", "none"]])

    @needs_cuda
    def test_virtual_gpus_do_without_one(self):
        self.run_with("--gpus", 3, "--no-mps", "--", *SHOW)
        self.assert_events("job")
        self.run_with("--gpus", 3, "--", *SHOW, CUDA_MPS_PIPE_DIRECTORY="given")
        self.assertEqual(self.lines(), [["job", "given", "all", "3,0,0"]])
        self.assertIn("in turn", self.run_with("--gpus", 3, "--", *SHOW, FAILS="1").stderr)
        self.assert_events("-d", "job")
        self.control.unlink()
        self.assertEqual(self.run_with("--gpus", 3, "--", *SHOW).stderr, "")
        self.assert_events("job")


if __name__ == "__main__":
    unittest.main()
