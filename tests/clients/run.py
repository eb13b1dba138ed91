"""Starts each client on two ranks, and proves from its log that it ran on allhands."""

import json
import math
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

RANKS = 2
PATIENCE = int(os.environ.get("PATIENCE", "300"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch(client, library, ours):
    """Returns what each rank wrote as its result."""
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        script = Path(__file__).with_name(f"on_{client}.py")
        ranks = [
            subprocess.Popen(
                [sys.executable, script, str(rank), folder, str(port)],
                env=os.environ
                | {
                    "LD_PRELOAD": library,
                    "NCCL_DEBUG": "INFO",
                    "NCCL_DEBUG_SUBSYS": "INIT,COLL",
                    "NCCL_DEBUG_FILE": str(folder / f"log{rank}"),
                },
            )
            for rank in range(RANKS)
        ]
        try:
            assert [rank.wait(PATIENCE) for rank in ranks] == [0] * RANKS, "a rank failed"
        finally:
            for rank in ranks:
                rank.kill()
        for rank in range(RANKS):
            log = (folder / f"log{rank}").read_text()
            assert (f"rank {rank}: all_reduce of" in log) == ours, "the wrong library ran"
            assert not ours or "NCCL WARN" not in log, log[log.index("NCCL WARN") :][:500]
        return [json.loads((folder / f"result{rank}").read_text()) for rank in range(RANKS)]


def compare_losses(ours, theirs):
    assert {ours["nccl"], theirs["nccl"]} > {23007}, "the libraries do not differ"
    for method, tolerance in [("ddp", 1e-5), ("fsdp2", 1e-5), ("fsdp2_bfloat16", 1e-2)]:
        pairs = list(zip(ours[method], theirs[method], strict=True))
        worst = max(abs(own - other) / other for own, other in pairs)
        print(f"  {method}: loss {pairs[0][0]:.4f} to {pairs[-1][0]:.4f}, differs by {worst:.1e}")
        assert all(math.isclose(own, other, rel_tol=tolerance) for own, other in pairs), method
        assert pairs[-1][0] < 0.8 * pairs[0][0], f"{method} did not learn"


def main(library, nvidia, *clients):
    failed = 0
    for client in clients:
        try:
            results = launch(client, library, ours=True)
            if client == "torch":
                for ours, theirs in zip(results, launch(client, nvidia, ours=False), strict=True):
                    compare_losses(ours, theirs)
            print(f"ok   {client} {results[0]['version']}", flush=True)
        except (AssertionError, subprocess.TimeoutExpired) as failure:
            failed += 1
            print(f"FAIL {client}: {failure}", flush=True)
    print(f"{len(clients) - failed} passed, {failed} failed")
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
