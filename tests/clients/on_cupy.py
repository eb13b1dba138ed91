"""One of two ranks of CuPy's NCCL communicator."""

import json
import os
import pickle
import sys
import time
from pathlib import Path

import cupy
import cupyx
from cupy.cuda import nccl

RANK, FOLDER = int(os.environ["RANK"]), Path(sys.argv[1])
COUNT = 1_000_003

cupy.cuda.Device(RANK % cupy.cuda.runtime.getDeviceCount()).use()
assert nccl.get_version() == 23007
if RANK == 0:
    (FOLDER / "draft").write_bytes(pickle.dumps(nccl.get_unique_id()))
    (FOLDER / "draft").rename(FOLDER / "id")
while not (FOLDER / "id").exists():
    time.sleep(0.01)
communicator = nccl.NcclCommunicator(2, pickle.loads((FOLDER / "id").read_bytes()), RANK)

stream = cupy.cuda.Stream.null.ptr
base = cupy.arange(COUNT, dtype=cupy.float32)
own, one, two = base + RANK, cupy.empty_like(base), cupy.empty(2 * COUNT, dtype=cupy.float32)
communicator.allReduce(own.data.ptr, one.data.ptr, COUNT, nccl.NCCL_FLOAT, nccl.NCCL_SUM, stream)
assert cupy.array_equal(one, 2 * base + 1)
communicator.allGather(own.data.ptr, two.data.ptr, COUNT, nccl.NCCL_FLOAT, stream)
assert cupy.array_equal(two, cupy.concatenate([base, base + 1]))
nccl.groupStart()
communicator.send(own.data.ptr, COUNT, nccl.NCCL_FLOAT, 1 - RANK, stream)
communicator.recv(one.data.ptr, COUNT, nccl.NCCL_FLOAT, 1 - RANK, stream)
nccl.groupEnd()
assert cupy.array_equal(one, base + 1 - RANK)

managed = cupy.ndarray(COUNT, cupy.float32, cupy.cuda.malloc_managed(4 * COUNT))
pinned = cupyx.empty_pinned(COUNT, cupy.float32)
managed[:] = own
communicator.allReduce(
    managed.data.ptr, pinned.ctypes.data, COUNT, nccl.NCCL_FLOAT, nccl.NCCL_SUM, stream
)
assert ((2 * base + 1).get() == pinned).all()
communicator.check_async_error()
communicator.destroy()
(FOLDER / f"result{RANK}").write_text(json.dumps({"version": cupy.__version__}))
