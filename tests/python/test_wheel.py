"""What the wheel holds beside the API: the command and the C library."""

import json
import os
import signal
import subprocess
import sys

import pytest
from harness import PATIENCE, output_of

import allhands

WHERE_IS_NCCL = """
import ctypes
ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version := ctypes.c_int()))
print(version.value, *{line.split()[-1] for line in open("/proc/self/maps") if "libnccl" in line})
"""


def test_the_command_has_the_version_of_the_package():
    assert output_of("allhands", "--version").split() == ["allhands", allhands.__version__]


@pytest.mark.skipif("WHEEL" not in os.environ, reason="WHEEL does not name the wheel")
def test_the_wheel_is_small_and_serves_every_python():
    assert "-cp310-abi3-" in os.environ["WHEEL"] and os.path.getsize(os.environ["WHEEL"]) < 15e6


def test_importing_loads_no_other_package():
    modules = output_of(sys.executable, "-c", "import allhands, sys; print(*sys.modules)").split()
    assert not {"numpy", "torch"} & set(modules)


def test_bench_starts_copies_of_itself(tmp_path):
    flags = "--procs 3 --device cpu -b 1k -e 1k -n 2 -w 1 --json".split()
    report = json.loads(output_of("allhands", "bench", "all_reduce", *flags, cwd=tmp_path))
    assert report["out_of_bounds"]["count"] == 0 and len(report["config"]["devices"]) == 3


def test_ctrl_c_ends_the_command():
    flags = "--procs 2 --device cpu -b 1k -e 1k -n 1000000000".split()
    with subprocess.Popen(
        ["allhands", "bench", "all_reduce", *flags],
        stdout=subprocess.PIPE,
        # A test that runs in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as bench:
        try:
            assert bench.stdout.readline()
            bench.send_signal(signal.SIGINT)
            assert bench.wait(PATIENCE) == -signal.SIGINT
        finally:
            bench.kill()


def test_run_preloads_the_library_of_the_wheel():
    output = output_of("allhands", "run", "-q", "--", sys.executable, "-c", WHERE_IS_NCCL)
    assert output.split() == ["23007", f"{allhands.library_dir()}/libnccl.so.2"]


def test_run_hands_on_the_status_and_no_ignored_signal():
    ignored = ["grep", "SigIgn", "/proc/self/status"]
    assert output_of("allhands", "run", "-q", "--", *ignored) == output_of(*ignored)
    assert subprocess.call(["allhands", "run", "-q", "--", "sh", "-c", "exit 7"]) == 7
