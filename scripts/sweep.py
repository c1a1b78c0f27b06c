"""Hook each class of monai.networks.nets, compare it with PyTorch, and print the table of docs/networks.md."""

import argparse
import contextlib
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from catalogue import CATALOGUE, Case, make
from torch.utils._pytree import tree_leaves

from monai_trt import TrtCompileError, status, trt_compile
from monai_trt.diagnostics.measuring import relative_error

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOLERANCE = 2e-2 if DEVICE.type == "cuda" else 1e-4
IN_AN_ENGINE = "in an engine"


def outcome(name: str, dims: int) -> str:
    try:
        return compared(partial(make, name, dims, DEVICE))
    except ImportError as error:
        return f"not tried: {str(error).splitlines()[0]}"


@torch.no_grad()
def compared(make_case: Callable[[], Case]) -> str:
    network, args, kwargs = make_case()
    expected = tree_leaves(make_case()[0](*args, **kwargs))
    with tempfile.TemporaryDirectory() as folder:
        try:
            actual = tree_leaves(trt_compile(network, Path(folder, "whole"))(*args, **kwargs))
        except TrtCompileError as error:
            parts = trt_compile(make_case()[0], Path(folder, "parts"), {"fallback": True})
            parts(*args, **kwargs)
            has_parts = any(record.engine_calls for record in status(parts))
            return _cause(str(error), network) + ". With `fallback`, its parts run in engines" * has_parts
    if not (record := status(network)[0]).engine_calls:
        return _cause(str(record.reason), network)
    pairs = [pair for pair in zip(actual, expected, strict=True) if isinstance(pair[1], torch.Tensor)]
    if not any(wanted.count_nonzero() for _, wanted in pairs):
        return "not compared: it returns zeros"
    worst = float(torch.tensor([relative_error(got.float(), wanted.float()) for got, wanted in pairs]).max())
    return IN_AN_ENGINE if worst <= TOLERANCE else f"WRONG by {worst:.1e}"


def _cause(message: str, network: torch.nn.Module) -> str:
    """Its first sentence, without the network's name."""
    return re.sub(f" of (type )?{type(network).__name__}", "", message.partition(". ")[0])


def table(outcomes: dict[tuple[str, int], str]) -> str:
    axes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (name, dims), found in outcomes.items():
        axes[found, name].append(f"{dims}D" if dims else "no image")
    rows: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (found, name), tried in axes.items():
        rows[found, " and ".join(tried)].append(name)
    ordered = sorted(rows, key=lambda row: (row[0] != IN_AN_ENGINE, row))
    lines = [f"| {', '.join(rows[found, tried])} | {tried} | {found} |" for found, tried in ordered]
    return "\n".join(["| classes | tried in | result |", "|---|---|---|", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = sorted({name for name, _ in CATALOGUE})
    parser.add_argument("names", nargs="*", metavar="CLASS", help="default: all")
    names = parser.parse_args().names or known
    if wrong := set(names).difference(known):
        parser.error(f"unknown class {min(wrong)}: choose from {', '.join(known)}")
    outcomes = {}
    with contextlib.redirect_stdout(sys.stderr):  # which leaves the table alone on stdout
        for case in (case for case in CATALOGUE if case[0] in names):
            outcomes[case] = outcome(*case)
            print(*case, outcomes[case])
    print(table(outcomes))


if __name__ == "__main__":
    main()
