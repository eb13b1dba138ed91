"""One of two JAX processes that run a psum."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

RANK, FOLDER, ADDRESS = int(os.environ["RANK"]), Path(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}"

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
gpus = subprocess.check_output(["nvidia-smi", "-L"], text=True).count("GPU-")
jax.distributed.initialize(ADDRESS, 2, RANK, [RANK % gpus], coordinator_bind_address=ADDRESS)
mesh, rows = Mesh(np.array(jax.devices()), "ranks"), PartitionSpec("ranks")
psum = jax.shard_map(lambda x: jax.lax.psum(x, "ranks"), mesh=mesh, in_specs=rows, out_specs=rows)
for count in (3, 1_000_003):
    base = np.arange(count, dtype=np.float32)[None]
    data = jax.make_array_from_process_local_data(NamedSharding(mesh, rows), base + RANK)
    assert np.array_equal(jax.jit(psum)(data).addressable_data(0), 2 * base + 1)
jax.distributed.shutdown()
(FOLDER / f"result{RANK}").write_text(json.dumps({"version": jax.__version__}))
