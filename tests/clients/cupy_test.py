"""CuPy's NCCL binding on Braid, with three ranks in one process. Run it as `braid run -- python3 cupy_test.py`."""

import cupy
from cupy.cuda import nccl
from proof import CallLog

RANKS = 3

log = CallLog()
communicators = nccl.NcclCommunicator.initAll([0] * RANKS)
inputs = [cupy.arange(100_001, dtype=cupy.float32) + rank for rank in range(RANKS)]
sums = [cupy.zeros_like(each) for each in inputs]
shifted = [cupy.zeros_like(each) for each in inputs]
with log.expecting_calls():
    nccl.groupStart()
    for rank, communicator in enumerate(communicators):
        own, count = inputs[rank].data.ptr, inputs[rank].size
        communicator.allReduce(own, sums[rank].data.ptr, count, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
        communicator.send(own, count, nccl.NCCL_FLOAT32, (rank + 1) % RANKS, 0)
        communicator.recv(shifted[rank].data.ptr, count, nccl.NCCL_FLOAT32, (rank - 1) % RANKS, 0)
    nccl.groupEnd()
for rank in range(RANKS):
    cupy.testing.assert_array_equal(sums[rank], sum(inputs))
    cupy.testing.assert_array_equal(shifted[rank], inputs[rank - 1])
print(f"CuPy {cupy.__version__}: 1 passed, 0 failed")
