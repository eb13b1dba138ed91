"""One of two ranks that hand the GPU arrays of CuPy, PyTorch and JAX to `import allhands`."""

import json
import os
import sys
from pathlib import Path

import cupy
import jax
import numpy as np
import torch

import allhands

FOLDER, COUNT = Path(sys.argv[1]), 1_000_003
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


class OnlyCudaArray:
    """Hides an array's DLPack."""

    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def refuses(message, array):
    try:
        world.all_reduce(array)
    except allhands.ArgumentError as error:
        assert message in str(error), error
    else:
        raise AssertionError(f"no error that says {message!r}")


def check_cupy(view):
    with cupy.cuda.Stream(non_blocking=True):
        base = cupy.arange(COUNT, dtype=cupy.float32)
        data, both = base + world.rank, cupy.empty((2, COUNT), cupy.float32)
        world.all_gather(view(data), view(both))
        world.all_reduce(view(data))
        assert cupy.array_equal(both, cupy.stack([base, base + 1]))
        assert cupy.array_equal(data, 2 * base + 1)
        world.exchange(sends=[(view(both[world.rank]), peer)], receives=[(view(data), peer)])
        assert cupy.array_equal(data, base + peer)
        refuses("not contiguous", view(both[:, ::2]))


def check_torch(dtype):
    # The call must wait for the fill, which is still queued behind the sleep.
    data = torch.zeros(COUNT, dtype=dtype, device="cuda")
    torch.cuda._sleep(50_000_000)
    data.fill_(world.rank + 1)
    world.all_reduce(data)
    assert torch.all(data == 3)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            world.all_reduce(data.add_(1), stream=stream.cuda_stream)
        assert torch.all(data == 38)
    world.synchronize()


def check_jax():
    data = jax.device_put(np.full(COUNT, world.rank + 1, np.float32), jax.devices()[gpu])
    out = cupy.empty(COUNT, cupy.float32)
    world.all_reduce(data, out, op="max")
    assert cupy.all(out == 2)


with allhands.init("cuda", timeout=120) as world:
    gpu, peer = int(world.device.removeprefix("cuda:")), 1 - world.rank
    torch.cuda.set_device(gpu)
    cupy.cuda.Device(gpu).use()
    check_cupy(lambda array: array)
    check_cupy(OnlyCudaArray)
    check_torch(torch.float32)
    check_torch(torch.bfloat16)
    check_jax()
    refuses("is on host memory", np.ones(4))
    world.barrier()
(FOLDER / f"result{world.rank}").write_text(json.dumps({"version": allhands.__version__}))
