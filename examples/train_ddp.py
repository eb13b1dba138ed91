"""Train a small network on CPUs under DistributedDataParallel.

torchrun --nproc-per-node 2 train_ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("allhands")  # In place of "gloo". Nothing else changes.
torch.manual_seed(dist.get_rank())

network = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
model = nn.parallel.DistributedDataParallel(network)
optimiser = torch.optim.SGD(model.parameters(), lr=0.05)

for step in range(101):
    inputs = torch.randn(32, 8)
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 50 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")

dist.destroy_process_group()
