"""The `braid` command, its MPI twin, and the library as a file."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

BUILD = Path(os.environ["BRAID_TEST_BUILD"])
LIBRARY = BUILD / "lib/libnccl.so.2"
COLLECTIVES = "all_reduce,broadcast,reduce,all_gather,reduce_scatter,all_to_all,gather,scatter,send_recv"
QUICK = ["-b", "64", "-e", "256K", "-f", "64", "--batches", "1"]


def run(*command, **environment):
    words = [str(word) for word in command]
    return subprocess.run(words, env=os.environ | environment, capture_output=True, text=True, timeout=300, check=False)


def bench(*arguments, **environment):
    return run(BUILD / "bin/braid", "bench", "--device", "cpu", *arguments, **environment)


class Bench(unittest.TestCase):
    def rows(self, result):
        self.assertEqual(result.returncode, 0, result.stderr)
        return json.loads(result.stdout)["rows"]

    def test_every_collective_is_checked_and_timed(self):
        rows = self.rows(bench("-n", 3, "-c", COLLECTIVES, "-d", "bfloat16", "--offset", 1, *QUICK, "--json", "-"))
        self.assertEqual(len(rows), 27)
        for row in rows:
            result = row["results"][0]
            self.assertEqual(result["wrong"], 0)
            self.assertAlmostEqual(result["algbw_gbps"], row["bytes"] / result["time_us"] / 1e3)
        first = rows[0]["results"][0]
        self.assertAlmostEqual(first["busbw_gbps"], first["algbw_gbps"] * 4 / 3)

    def test_other_spellings_of_collectives_are_taken_and_json_keeps_its_own(self):
        names = "AllReduce,all-gather,alltoall,all_to_all,sendrecv,send_recv"
        rows = self.rows(bench("-n", 1, "-c", names, "-e", 8, "--batches", 1, "--json", "-"))
        self.assertEqual(
            [row["collective"] for row in rows], ["all_reduce", "all_gather", *["alltoall"] * 2, *["sendrecv"] * 2]
        )

    def test_one_pair_sends_while_the_other_ranks_idle(self):
        report = json.loads(bench("-n", 3, "-c", "send_recv", "--one-pair", *QUICK, "--json", "-").stdout)
        self.assertTrue(report["one_pair"])
        self.assertEqual([row["results"][0]["wrong"] for row in report["rows"]], [0, 0, 0])

    def test_idle_communicators_are_opened_for_each_library(self):
        result = bench("-n", 2, "--idle", 2, "--vs", LIBRARY, *QUICK, NCCL_DEBUG="INFO")
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertEqual((result.stdout + result.stderr).count("rank 0 of 2 is ready"), 6)

    def test_in_place_groups_against_another_library(self):
        arguments = ["-n", 2, "-c", "all_gather,reduce_scatter", "--in-place", "-m", 3, "--vs", LIBRARY]
        for row in self.rows(bench(*arguments, *QUICK, "--json", "-")):
            own, other = row["results"]
            self.assertAlmostEqual(row["ratio"], other["time_us"] / own["time_us"])

    def test_the_floor_is_timed_beside_every_collective(self):
        for row in self.rows(bench("-n", 2, "-c", COLLECTIVES, "-m", 2, "--floor", *QUICK, "--json", "-")):
            (own,) = row["results"]
            self.assertAlmostEqual(row["floor"]["ratio"], own["time_us"] / row["floor"]["time_us"])
        table = bench("-n", 2, "--floor", "--vs", LIBRARY, *QUICK).stdout
        self.assertIn("time/copy", table)
        self.assertEqual([len(line.split()) for line in table.splitlines() if line.startswith(" ")], [11] * 3)

    def test_the_prediction_follows_the_cost_model(self):
        def predicted(**environment):
            result = bench("-n", 2, "-c", COLLECTIVES, "--predict", *QUICK, "--json", "-", **environment)
            return [row["predicted_us"] for row in self.rows(result)]

        slow = predicted(BRAID_COST_MODEL="start=5000,short_start=5000,tiny_start=5000")
        for usual, slower in zip(predicted(), slow, strict=True):
            self.assertTrue(0 < usual < 5000 < slower, (usual, slower))
        self.assertIn("predicted (us)", bench("-n", 2, "--predict", *QUICK).stdout)

    def test_a_wrong_result_fails_the_run(self):
        result = bench("-n", 2, "--vs", BUILD / "lib/libfaulty_library.so", *QUICK, "--json", "-")
        self.assertEqual(result.returncode, 1)
        self.assertIn("some results were wrong", result.stderr)
        self.assertEqual([each["wrong"] > 0 for each in json.loads(result.stdout)["rows"][0]["results"]], [False, True])

    def test_every_operator_is_run_and_checked(self):
        sizes = ["-n", 3, "-c", "all_reduce,reduce,reduce_scatter", "-b", "64K", "-e", "64K", "--batches", 1]
        for op, kind in [
            ("prod", "float8e5m2"),
            ("max", "int8"),
            ("min", "float16"),
            ("avg", "int32"),
            ("avg", "bfloat16"),
        ]:
            with self.subTest(op=op, kind=kind):
                result = bench(*sizes, "-o", op, "-d", kind, "--json", "-", NCCL_ALGO="Ring")
                self.assertEqual([row["results"][0]["wrong"] for row in self.rows(result)], [0] * 3)
                self.assertEqual(json.loads(result.stdout)["op"], op)
        # An average's tolerance must not hide a wrong element.
        self.assertIn("wrong", bench(*sizes, "-o", "avg", "--vs", BUILD / "lib/libfaulty_library.so").stderr)

    def test_the_cap_on_blocks_wins_over_the_environment(self):
        result = bench("-n", 2, "--blocks", 2, *QUICK, NCCL_DEBUG="INFO", NCCL_MAX_CTAS="8", NCCL_MIN_CTAS="8")
        self.assertIn("at most 2 blocks", result.stdout)
        self.assertIn("NCCL_MAX_CTAS set by environment to 2", result.stdout + result.stderr)
        self.assertRegex(result.stdout + result.stderr, "with 1 to [12] channels")

    def test_json_goes_to_a_new_file_only(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / 'a "b".json'
            self.assertIn("busbw", bench("-n", 2, *QUICK, "--json", path).stdout)
            written = path.read_text()
            self.assertEqual(json.loads(written)["ranks"], 2)
            self.assertIn("exists already", bench("-n", 1, *QUICK, "--json", path).stderr)
            self.assertEqual(path.read_text(), written)

    def test_the_plot_has_a_line_for_each_series_and_library(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "plot.svg"
            arguments = ["-n", 2, "-c", "all_reduce,broadcast", "--vs", LIBRARY, *QUICK, "--plot", path]
            self.assertEqual(bench(*arguments).returncode, 0)
            lines = ElementTree.parse(path).findall(".//{*}polyline")
            self.assertEqual([len(line.get("points").split()) for line in lines], [3] * 4)
            self.assertIn("exists already", bench(*arguments).stderr)

    def test_it_joins_a_launcher_whose_ranks_count_as_hosts(self):
        inner = [BUILD / "bin/braid", "bench", "--device", "cpu", "--hosts", 3, "-R", "windows", *QUICK]
        result = run(BUILD / "bin/braid", "run", "-n", 3, "--", *inner, NCCL_SOCKET_IFNAME="lo", NCCL_DEBUG="INIT")
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertEqual(result.stdout.count("3 ranks on CPUs as 3 hosts"), 1)
        self.assertIn("TCP", result.stdout)

    def test_puts_are_checked_and_need_windows(self):
        rows = self.rows(bench("-n", 3, "-c", "put_signal", "-R", "windows", "-m", 2, *QUICK, "--json", "-"))
        self.assertEqual([(row["collective"], row["results"][0]["wrong"]) for row in rows], [("put_signal", 0)] * 3)
        self.assertIn("-R windows", bench("-n", 2, "-c", "put_signal").stderr)

    def test_startup_measures_each_kind_of_communicator(self):
        report = bench("-n", 2, "--startup").stdout
        self.assertRegex(report, r"Braid suspends and resumes the first in \d+\.\d ms, and frees \d")
        rows = [line.split() for line in report.splitlines() if not line.startswith("#")]
        self.assertEqual([row[1] for row in rows], ["first", "further", "one-rank"])
        self.assertTrue(all(float(row[2]) > 0 for row in rows))

    def test_one_rank_of_the_largest_job_starts_within_its_memory(self):
        sample = str(Path(__file__).parent / "topology/sample.xml")
        for arguments, environment in [([], {}), (["--hosts", 16384], {"NCCL_TOPO_FILE": sample})]:
            result = bench("--made-up", 32768, *arguments, NCCL_DEBUG="INFO", **environment)
            self.assertEqual(result.returncode, 0, result.stderr)
            self.assertIn("rank 0 of 32768 is ready", result.stdout + result.stderr)
            self.assertEqual("stand in for GPUs" in result.stdout + result.stderr, bool(environment))
            self.assertLess(float(result.stdout.splitlines()[-1].split()[-1]), 128)

    def test_bad_input_names_its_cause(self):
        for arguments, environment, cause in [
            (["-b", "1M", "-e", "1K"], {}, "--min-bytes is larger"),
            (["--made-up", 32769], {}, "32768"),
            (["--made-up", 9, "--hosts", 2], {}, "do not fill 2 hosts evenly"),
            (["--made-up", 8], {"BRAID_INIT_TIMEOUT": "soon"}, "BRAID_INIT_TIMEOUT"),
            (["--floor", "--in-place"], {}, "nothing to copy"),
            (["-n", 0], {}, "--ranks"),
            (["-c", "barrier"], {}, "barrier not in"),
            (["--vs", __file__], {}, "cannot open"),
            (["--launch", "graph"], {}, "needs a GPU"),
            (["--between"], {}, "--between needs a GPU"),
            (["--one-pair"], {}, "--one-pair needs '-c send_recv'"),
            (["--one-pair", "-c", "send_recv", "-n", 1], {}, "two ranks or more"),
            (["--blocks", 65], {}, "--blocks"),
            (["-c", "broadcast", "-o", "max"], {}, "--op needs all_reduce"),
            ([], {"NCCL_ALGO": "Hierarchical"}, "what can: OneShot"),
        ]:
            with self.subTest(cause):
                result = bench(*arguments, **environment)
                self.assertNotEqual(result.returncode, 0)
                self.assertIn(cause, result.stderr)

    @unittest.skipUnless(shutil.which("mpirun") and (BUILD / "bin/braid-bench-mpi").exists(), "MPI is not installed")
    def test_the_mpi_twin_checks_both_libraries(self):
        result = run(
            *["mpirun", "-np", 2, BUILD / "bin/braid-bench-mpi", "-c", COLLECTIVES, *QUICK, "--json", "-"],
            OMPI_ALLOW_RUN_AS_ROOT="1",
            OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
            OMPI_MCA_rmaps_base_oversubscribe="1",
            OMPI_MCA_pml="ob1",
            OMPI_MCA_btl="self,vader",
            OMPI_MCA_oob_tcp_if_include="lo",
        )
        self.assertEqual([[each["wrong"] for each in row["results"]] for row in self.rows(result)], [[0, 0]] * 27)


class Run(unittest.TestCase):
    def python(self, options, program, *arguments):
        return [BUILD / "bin/braid", "run", *options, "--", sys.executable, "-c", program, *arguments]

    def test_the_command_gets_braid_and_its_words_untouched(self):
        program = "import ctypes, sys; ctypes.CDLL(None).braidGetVersionString; print(sys.argv[1:])"
        words = ["a b", "$HOME;", "--", "-n", "[1,2]", ""]
        self.assertEqual(run(*self.python([], program, *words)).stdout.strip(), str(words))

    def test_ranks_get_their_variables(self):
        script = 'echo "$RANK/$LOCAL_RANK/$WORLD_SIZE/${MASTER_PORT:+port}"'
        result = run(BUILD / "bin/braid", "run", "-n", 2, "--", "sh", "-c", script)
        self.assertEqual(sorted(result.stdout.split()), ["0/0/2/port", "1/1/2/port"])

    def test_the_port_is_none_that_linux_hands_out_meanwhile(self):
        port = run(BUILD / "bin/braid", "run", "-n", 1, "--", "printenv", "MASTER_PORT").stdout
        self.assertIn(int(port), range(1024, 32768))

    def test_gloo_is_replaced_only_on_request(self):
        for options, output in [([], ""), (["--gloo"], "1\n"), (["--gloo", "-n", 2], "1\n1\n")]:
            self.assertEqual(
                run(BUILD / "bin/braid", "run", *options, "--", "printenv", "BRAID_REPLACE_GLOO").stdout, output
            )

    def test_serving_engines_are_told_of_the_library(self):
        result = run(BUILD / "bin/braid", "run", "--", "printenv", "VLLM_NCCL_SO_PATH", "SGLANG_NCCL_SO_PATH")
        self.assertEqual([Path(path).resolve() for path in result.stdout.split()], [LIBRARY.resolve()] * 2)

    def test_their_own_all_reduces_are_switched_off_on_request(self):
        first, fused = "--disable-custom-all-reduce", "--compilation-config.pass_config.fuse_allreduce_rms=false"
        sglang = [first, "--enforce-disable-flashinfer-allreduce-fusion"]
        show = ["sh", "-c", 'echo "$VLLM_ALLREDUCE_USE_SYMM_MEM$VLLM_ALLREDUCE_USE_FLASHINFER" "$@"', "sh"]
        for words, added, advice in [
            (["/opt/bin/vllm", "serve", "model"], [first, fused], "^$"),
            (["python", "-m", "vllm.entrypoints.cli.main", "serve"], [first, fused], "^$"),
            (["vllm", "serve", "-cc", "{}"], [first], "fuse_allreduce_rms=false"),
            (["sglang", "serve"], sglang, "^$"),
            (["python", "-m", "sglang.launch_server"], sglang, "^$"),
            (["python", "script.py", "vllm"], [], "disable_custom_all_reduce=True"),
        ]:
            result = run(BUILD / "bin/braid", "run", "--no-custom-all-reduce", "--", *show, *words)
            self.assertEqual(result.stdout.split(), ["00", *words, *added])
            self.assertRegex(result.stderr, advice)
        self.assertEqual(run(BUILD / "bin/braid", "run", "--", *show, "vllm", "serve").stdout, " vllm serve\n")

    def test_prefixes_mark_whole_lines_of_each_stream(self):
        script = "printf 'a '; sleep 0.05; echo $RANK; seq 20000; printf last; echo oops >&2"
        result = run(BUILD / "bin/braid", "run", "-n", 2, "--prefix", "--", "sh", "-c", script)
        for rank in range(2):
            own = [line[4:] for line in result.stdout.splitlines() if line.startswith(f"[{rank}] ")]
            self.assertEqual(own, [f"a {rank}", *map(str, range(1, 20001)), "last"])
        self.assertEqual(sorted(result.stderr.splitlines()), ["[0] oops", "[1] oops"])

    def test_prefixes_keep_a_failed_ranks_last_words_and_its_status(self):
        result = run(*self.python(["-n", 1, "--prefix"], "import os; print('bye'); os._exit(7)"))
        self.assertEqual((result.returncode, result.stdout), (7, "[0] bye\n"))

    def test_prefixed_ranks_end_when_the_reader_leaves(self):
        command = [BUILD / "bin/braid", "run", "-n", "2", "--prefix", "--", "yes"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
            self.assertRegex(job.stdout.readline(), rb"\[[01]\] y\n")
            job.stdout.close()
            self.assertEqual(job.wait(60), 128 + signal.SIGPIPE)

    def test_the_first_failure_ends_the_others(self):
        result = run(
            *self.python(["-n", 3], "import os, time; os.environ['RANK'] == '1' and os._exit(7); time.sleep(999)")
        )
        self.assertEqual(result.returncode, 7)
        self.assertIn("rank 1 ended with status 7", result.stderr)

    def test_signals_are_passed_on(self):
        program = (
            "import os, signal, time; signal.signal(signal.SIGUSR1, lambda *_: os._exit(0));"
            "os.write(1, b'.'); time.sleep(200); os._exit(1)"
        )
        with subprocess.Popen([str(word) for word in self.python(["-n", 2], program)], stdout=subprocess.PIPE) as job:
            self.assertEqual(job.stdout.read(2), b"..")
            job.send_signal(signal.SIGUSR1)
            self.assertEqual(job.wait(), 0)

    def test_a_missing_command_is_named(self):
        result = run(BUILD / "bin/braid", "run", "--", "no-such-command")
        self.assertEqual(result.returncode, 127)
        self.assertIn("cannot run 'no-such-command'", result.stderr)
        self.assertIn("needs a command", run(BUILD / "bin/braid", "run").stderr)


class Help(unittest.TestCase):
    def test_no_command_shows_them_all_and_each_has_help(self):
        result = run(BUILD / "bin/braid")
        self.assertEqual(result.returncode, 2)
        for command in ("bench", "tune", "run", "env"):
            self.assertRegex(result.stderr, f"(?m)^  {command} ")
            self.assertIn(f"Usage: braid {command}", run(BUILD / "bin/braid", command, "--help").stdout)

    def test_help_is_a_command_too(self):
        for words in ([], ["bench"], ["doctor"]):
            result = run(BUILD / "bin/braid", "help", *words)
            self.assertEqual((result.returncode, result.stdout), (0, run(BUILD / "bin/braid", *words, "--help").stdout))

    def test_a_mistyped_name_gets_a_suggestion(self):
        for words, ending in [
            (["docter"], "'docter' is not a command; did you mean 'doctor'?"),
            (["bnech", "-n", 2], "did you mean 'bench'?"),
            (["help", "topology"], "did you mean 'topo'?"),
            (["stat"], "did you mean 'status'?"),
            (["frobnicate"], "'frobnicate' is not a command"),
            (["bench", "--rank=2"], "did you mean '--ranks'?"),
            (["run", "--glo", "--", "true"], "did you mean '--gloo'?"),
            (["bench", "-c", "all_redcue"], "did you mean 'all_reduce'?"),
        ]:
            with self.subTest(words):
                result = run(BUILD / "bin/braid", *words)
                self.assertNotEqual(result.returncode, 0)
                self.assertEqual(result.stderr.splitlines()[0][-len(ending) :], ending)

    def test_a_forgotten_double_dash_is_named(self):
        self.assertIn("needs a command after --", run(BUILD / "bin/braid", "run", "python", "-c", "1").stderr)

    def test_env_shows_defaults_and_values_but_no_secret(self):
        result = run(BUILD / "bin/braid", "env", BRAID_DEVICE="cpu", BRAID_SECRET="sesame", BRAID_DEVISE="cpu")
        self.assertEqual(result.returncode, 0)
        self.assertRegex(result.stdout, r"BRAID_DEVICE=cpu\n.*\n.*default: auto; value: cpu\n")
        self.assertRegex(result.stdout, r"NCCL_AGG_CHANNEL_TIME\n.*\n.*default: 2000; value: 2000\n")
        self.assertNotIn("sesame", result.stdout)
        self.assertRegex(result.stderr, "BRAID_DEVISE.*BRAID_DEVICE")

    def test_env_fails_on_a_bad_value(self):
        result = run(BUILD / "bin/braid", "env", BRAID_DEVICE="tpu")
        self.assertEqual(result.returncode, 1)
        self.assertIn("BRAID_DEVICE=tpu: expected auto", result.stderr)


class Library(unittest.TestCase):
    def test_it_exports_only_its_api(self):
        symbols = [line.split()[-1] for line in run("nm", "-D", "--defined-only", LIBRARY).stdout.splitlines()]
        self.assertIn("ncclAllReduce", symbols)
        self.assertEqual([name for name in symbols if not name.startswith(("nccl", "pnccl", "braid"))], [])

    def test_every_nccl_function_has_its_twin(self):
        symbols = {line.split()[-1] for line in run("nm", "-D", "--defined-only", LIBRARY).stdout.splitlines()}
        lonely = {name for name in symbols if name.startswith("nccl") and "p" + name not in symbols}
        self.assertEqual(lonely, {"ncclResetDebugInitInternal"})

    def test_it_has_nccls_name_and_needs_only_the_runtimes(self):
        entries = [line.split() for line in run("objdump", "-p", LIBRARY).stdout.splitlines()]
        self.assertIn(["SONAME", "libnccl.so.2"], entries)
        runtimes = ("libc.", "libm.", "libstdc++.", "libgcc_s.", "ld-linux", "libdl.", "librt.", "libpthread.")
        self.assertEqual([each for each in entries if each[:1] == ["NEEDED"] and not each[1].startswith(runtimes)], [])

    def test_the_manual_lists_every_setting(self):
        manual = "".join(page.read_text() for page in (Path(__file__).parent.parent / "docs").glob("*.md"))
        names = [each["name"] for each in json.loads(run(BUILD / "bin/braid", "env", "--json").stdout)["settings"]]
        self.assertIn("NCCL_ALGO", names)
        self.assertEqual([name for name in names if f"`{name}`" not in manual], [])


if __name__ == "__main__":
    unittest.main()
