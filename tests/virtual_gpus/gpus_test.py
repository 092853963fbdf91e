"""What programs see under `braid run --gpus`, over the stand-ins."""

import importlib.metadata
import importlib.util
import json
import re
import tempfile
import unittest

from launching import BUILD, STAND_INS, braid_run, command, python, report_of

RUNTIME = STAND_INS / "libcudart-stand-in.so"
GIB = 1 << 30
REAL_UUIDS = ["GPU-11111111-1111-1111-1111-111111111111", "GPU-22222222-2222-2222-2222-222222222222"]
MACHINE = """<system version="1"><cpu numaid="0" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143">
<pci busid="0000:10:00.0" class="0x030200" link_speed="32.0 GT/s PCIe" link_width="16">
<gpu dev="0" sm="90" rank="0" gdr="0"/></pci></cpu></system>"""

# The name and the UUID of each GPU that the runtime shows. The stand-in's name tells which real GPU it is.
DESCRIBE = f"""
runtime, properties = CDLL({str(RUNTIME)!r}), create_string_buffer(4096)
get = getattr(runtime, "cudaGetDeviceProperties_v2", None) or runtime.cudaGetDeviceProperties
count = output(runtime.cudaGetDeviceCount, c_int)
def describe(ordinal):
    assert get(properties, ordinal) == 0
    return f"{{properties.value.decode()}} {{properties[256:261].hex()}}"
report(count if isinstance(count, str) else [describe(ordinal) for ordinal in range(count)])
"""


class Programs(unittest.TestCase):
    def test_a_linked_program(self):
        result = braid_run("--gpus", 4, "--no-mps", "--", BUILD / "bin/virtual_gpus_program")
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        self.assertRegex(result.stdout, r"PASSED  \] \d\d tests")

    def test_the_launchers_variable_picks_the_real_gpu(self):
        for environment, real in [({}, 0), ({"CUDA_VISIBLE_DEVICES": "1,0"}, 1)]:
            expected = [f"Stand-in {real} b4a1d00{index}{11 * (real + 1)}" for index in range(4)]
            self.assertEqual(report_of(DESCRIBE, **environment), expected)

    def test_a_childs_variable_picks_virtual_gpus(self):
        for value, indices in [
            ("3,2", [3, 2]),
            ("2,4,1", [2]),
            ("GPU-b4a1d003-2222, 0", [3, 0]),
            ("", []),
            ("2,2", []),
        ]:
            child = "env", f"CUDA_VISIBLE_DEVICES={value}", *python(DESCRIBE)
            result = braid_run("--gpus", 4, "--no-mps", "--", *child, CUDA_VISIBLE_DEVICES="1")
            expected = [f"Stand-in 1 b4a1d00{index}22" for index in indices] or "error 100"
            self.assertEqual(json.loads(result.stdout), expected)

    def test_nvml_shows_the_same_gpus(self):
        program = """
            nvml = CDLL("libnvidia-ml.so.1")
            nvml.nvmlErrorString.restype = ctypes.c_char_p
            gpus = [output(nvml.nvmlDeviceGetHandleByIndex_v2, c_void_p, before=[index]) for index in range(5)]
            gpu, uuid, memory = c_void_p(gpus[2]), create_string_buffer(96), (c_uint64 * 3)()
            assert nvml.nvmlDeviceGetUUID(gpu, uuid, 96) == nvml.nvmlDeviceGetMemoryInfo(gpu, memory) == 0
            assert output(nvml.nvmlDeviceGetHandleByUUID, c_void_p, before=[uuid]) == gpus[2]
            assert output(nvml.nvmlDeviceGetHandleByPciBusId_v2, c_void_p, before=[b"0000:01:00.0"]) == gpus[0]
            assert output(nvml.nvmlDeviceGetHandleByPciBusId_v2, c_void_p, before=[b"0000:00:00.0"]) not in gpus
            assert output(nvml.nvmlDeviceOnSameBoard, c_int, before=[gpu, c_void_p(gpus[3])]) == 1
            assert nvml.nvmlErrorString(0) == b"Success" and not hasattr(nvml, "nvmlNoSuchFunction")
            index = output(nvml.nvmlDeviceGetIndex, c_int, before=[gpu])
            report([output(nvml.nvmlDeviceGetCount_v2, c_int), gpus[4], index, uuid.value.decode(), *memory])
        """
        for real in ("1", REAL_UUIDS[1]):
            expected = [4, "error 2", 2, "GPU-b4a1d002" + REAL_UUIDS[1][12:], 2 * GIB, 5 * GIB // 4, GIB // 2]
            self.assertEqual(report_of(program, CUDA_VISIBLE_DEVICES=real), expected)

    def test_bad_input_names_its_cause(self):
        for words, environment, cause in [
            (["--gpus", 0], {}, "--gpus"),
            (["--gpus", 65], {}, "64"),
            (["--gpus", 2], {"CUDA_VISIBLE_DEVICES": ""}, "names none"),
            (["--gpus", 2], {"CUDA_VISIBLE_DEVICES": "-1"}, "names none"),
            (["--gpus", 2, "--no-mps", "--", *command("--gpus", 2)], {}, "another `braid run --gpus`"),
            (["--mps", "--no-mps"], {}, "excludes"),
        ]:
            result = braid_run(*words, "--", "echo", "ran", **environment)
            self.assertEqual((result.returncode > 0, result.stdout), (True, ""))
            self.assertIn(cause, result.stderr)


class Braid(unittest.TestCase):
    """The simulated driver, with one GPU, is what Braid's static runtime would see."""

    START = f"""
        runtime, nccl = CDLL({str(RUNTIME)!r}), CDLL({str(BUILD / "lib/libnccl_simulated.so")!r})
        nccl.ncclGetLastError.restype = ctypes.c_char_p
        comms = (c_void_p * 3)()
        def device_of(comm):
            return output(nccl.ncclCommCuDevice, c_int, before=[c_void_p(comm)])
    """

    def report_of(self, program):
        with tempfile.NamedTemporaryFile("w") as machine:
            machine.write(MACHINE)
            machine.flush()
            environment = {"SIMULATED_CUDA_MACHINE": machine.name, "NCCL_SOCKET_IFNAME": "lo"}
            return report_of(self.START + program, "--no-mps", "--keep-nccl", **environment)

    def test_communicators_and_their_children_have_the_programs_ordinals(self):
        program = """
        assert nccl.ncclCommInitAll(comms, 3, (c_int * 3)(3, 1, 2)) == 0, nccl.ncclGetLastError(None)
        children = [c_void_p() for _ in comms]
        nccl.ncclGroupStart()
        for comm, child in zip(comms, children):
            nccl.ncclCommSplit(c_void_p(comm), 0, 0, byref(child), None)
        assert nccl.ncclGroupEnd() == 0, nccl.ncclGetLastError(None)
        report([device_of(comm) for comm in [*comms, *(child.value for child in children)]])
        """
        self.assertEqual(self.report_of(program), [3, 1, 2] * 2)

    def test_the_current_device_is_the_programs(self):
        program = """
        class Id(ctypes.Structure):
            _fields_ = [("bytes", ctypes.c_ubyte * 128)]
        identity = Id()
        assert runtime.cudaSetDevice(2) == nccl.ncclGetUniqueId(byref(identity)) == 0
        comm = output(nccl.ncclCommInitRank, c_void_p, 1, identity, 0)
        report([device_of(comm), nccl.ncclMemFree(c_void_p(output(nccl.ncclMemAlloc, c_void_p, c_size_t(100))))])
        """
        self.assertEqual(self.report_of(program), [2, 0])

    def test_it_knows_how_many_there_are_and_that_they_are_one(self):
        program = """
        def refusal(*devices):
            assert nccl.ncclCommInitAll(comms, 2, (c_int * 2)(*devices)) != 0
            return nccl.ncclGetLastError(None).decode()
        os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "0"
        report([refusal(4, 4), refusal(1, 2)])
        """
        missing, shared = self.report_of(program)
        self.assertIn("there is no GPU 4: CUDA sees 4", missing)
        self.assertIn("share one", shared)


def has_pytorch_for_this_runtime():
    if importlib.util.find_spec("torch") is None:
        return False
    major = re.search(rb"libcudart\.so\.(\d+)", RUNTIME.read_bytes())[1].decode()
    return any(re.search(rf"-cu{major}\b", each) for each in importlib.metadata.requires("torch") or [])


class PyTorch(unittest.TestCase):
    @unittest.skipUnless(has_pytorch_for_this_runtime(), "there is no PyTorch for this version of CUDA")
    def test_it_counts_selects_allocates_and_copies(self):
        program = """
            import torch
            before_init = torch.cuda.device_count(), torch.cuda.is_initialized()
            torch.cuda.set_device(2)
            properties, seen = torch.cuda.get_device_properties(3), []
            for setting in ("False", "True"):
                torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{setting}")
                here = torch.arange(5).cuda()
                there = here.to("cuda:3")
                large = torch.empty(1 << 30, dtype=torch.uint8, device="cuda:1")
                try:
                    torch.empty(3 << 29, dtype=torch.uint8, device="cuda:1")
                    sys.exit("it went past its share")
                except torch.OutOfMemoryError:
                    pass
                assert any(each["is_expandable"] for each in torch.cuda.memory_snapshot()) == (setting == "True")
                free, total = torch.cuda.mem_get_info(1)
                seen.append([str(here.device), there.tolist(), round(free / total, 1)])
                del here, there, large
                torch.cuda.empty_cache()
                assert torch.cuda.mem_get_info(1) == (total, total)
            assert torch.cuda.can_device_access_peer(0, 3) and torch._C._cuda_hasPrimaryContext(2)
            counts = torch._C._cuda_getDeviceCount(), torch.cuda.current_device()
            report([*before_init, *counts, properties.total_memory, str(properties.uuid)[:13], seen])
        """
        expected = [4, False, 4, 2, 2 * GIB, "b4a1d003-1111", [["cuda:2", [0, 1, 2, 3, 4], 0.5]] * 2]
        self.assertEqual(report_of(program, LD_PRELOAD=str(RUNTIME)), expected)
