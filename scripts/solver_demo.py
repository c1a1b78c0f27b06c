"""How near `generate`'s solvers come to the exact flow on the demo model: `python scripts/solver_demo.py [SEEDS]`.

The exact flow is taken as 100 steps of `multistep`. The table has the root mean square of each image's distance from
that one, in HU, as the mean and the worst over the seeds.
"""

import sys

import numpy as np

from monai_trt.bench.report import markdown
from monai_trt.maisi import Sampler

EXACT = "multistep", 100
TRIALS = [("euler", 10), ("euler", 30), ("multistep", 10), ("multistep", 15), ("multistep", 30)]


def images(solver: str, steps: int, seeds: int) -> np.ndarray:
    """The demo's images for the first seeds."""
    sampler = Sampler(solver=solver, steps=steps, seamless=True)
    return np.stack([sampler.sample(seed).image for seed in range(seeds)])


def main(seeds: int = 20) -> None:
    """Prints the table."""
    exact, rows = images(*EXACT, seeds), [["solver", "steps", "mean HU", "worst HU"]]
    for solver, steps in TRIALS:
        errors = np.sqrt(np.square(images(solver, steps, seeds) - exact).mean((1, 2, 3)))
        rows.append([solver, str(steps), f"{errors.mean():.1f}", f"{errors.max():.1f}"])
    print(markdown(rows))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
