"""One of two PyTorch ranks: checks the collectives, then trains under DDP and FSDP2."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel

RANK, FOLDER = int(os.environ["RANK"]), Path(sys.argv[1])
PEER = 1 - RANK
VOCABULARY, WIDTH, STEPS = 64, 256, 20


def full(count, value):
    return torch.full((count,), float(value), device="cuda")


def check_collectives():
    for count in (5, 3_000_001):
        outgoing, incoming = full(count, RANK + 1), full(count, 0)
        batch = [dist.P2POp(dist.irecv, incoming, PEER), dist.P2POp(dist.isend, outgoing, PEER)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert torch.equal(incoming, full(count, PEER + 1))

        blocks = torch.cat([full(count, 10 * RANK + to) for to in range(2)])
        swapped = torch.empty_like(blocks)
        dist.all_to_all_single(swapped, blocks)
        assert torch.equal(swapped, torch.cat([full(count, 10 * by + RANK) for by in range(2)]))

    uneven = full(3 + 2 * RANK, 0)
    dist.all_to_all_single(
        uneven, full(3 + 2 * RANK, RANK), [1 + RANK, 2 + RANK], [1 + RANK, 2 + RANK]
    )
    assert uneven.tolist() == [0] * (1 + RANK) + [1] * (2 + RANK)

    for members in ([0, 1], [1]):
        group = dist.new_group(members)
        if RANK in members:
            data = full(100, RANK + 1)
            dist.all_reduce(data, group=group)
            assert torch.equal(data, full(100, sum(members) + len(members)))


def check_captured_all_reduce():
    data, graph = full(1 << 20, 0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(data)
    for step in range(5):
        data.fill_(step + RANK)
        graph.replay()
        dist.all_reduce(data)
        assert torch.equal(data, full(1 << 20, 4 * step + 2))


def check_cpu_group_beside():
    group, data = dist.new_group(backend="allhands"), torch.full((100,), RANK + 1)
    dist.all_reduce(data, group=group)
    dist.barrier(group)
    assert data.tolist() == [3] * 100


def transformer():
    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True) for _ in range(3)
    ]
    return nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY)
    ).cuda()


def sharded(dtype):
    model, policy = transformer(), MixedPrecisionPolicy(param_dtype=dtype)
    for module in [*model[1:-1], model]:
        fully_shard(module, mp_policy=policy)
    return model


def train(model):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    generator, losses = torch.Generator().manual_seed(RANK), []
    for _ in range(STEPS):
        tokens = torch.randint(VOCABULARY, (8, 32), generator=generator).cuda()
        with sdpa_kernel(SDPBackend.MATH):
            logits = model(tokens).float().flatten(0, 1)
        loss = nn.functional.cross_entropy(logits, (tokens.flatten() + 1) % VOCABULARY)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


def main():
    device = torch.device("cuda", RANK % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    major, minor, patch = dist.ProcessGroupNCCL.get_runtime_nccl_version()
    check_collectives()
    check_captured_all_reduce()
    check_cpu_group_beside()
    result = {
        "version": torch.__version__,
        "nccl": 10000 * major + 100 * minor + patch,
        "ddp": train(nn.parallel.DistributedDataParallel(transformer())),
        "fsdp2": train(sharded(torch.float32)),
        "fsdp2_bfloat16": train(sharded(torch.bfloat16)),
    }
    dist.destroy_process_group()
    (FOLDER / f"result{RANK}").write_text(json.dumps(result))


main()
