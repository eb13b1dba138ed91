"""Fit a line to points that are spread over the ranks, with NumPy.

torchrun --nproc-per-node 4 least_squares.py    # or mpirun -np 4 python ..., srun, or alone
"""

import numpy as np

import allhands

with allhands.init() as world:
    random = np.random.default_rng(world.rank)
    x = random.uniform(-1, 1, 100_000)
    y = 3 * x + 2 + random.normal(0, 0.1, len(x))

    # The normal equations of all points are the sum of those of each rank's.
    design = np.column_stack([x, np.ones_like(x)])
    left, right = design.T @ design, design.T @ y
    world.all_reduce(left)
    world.all_reduce(right)

    slope, intercept = np.linalg.solve(left, right)
    if world.rank == 0:
        print(f"y = {slope:.2f} x + {intercept:.2f} on {world.size} ranks")
