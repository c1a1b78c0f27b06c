"""Measure speed, error and memory beside PyTorch and other compilers."""

import argparse
from collections.abc import Collection
from pathlib import Path

from monai_trt.cli.errors import CommandError
from monai_trt.errors import unknown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--work", nargs="+", metavar="NAME", help="workloads, such as unet-64 or decoder-48 (default: all)")
    add("--runner", nargs="+", metavar="NAME", help="runners, such as eager, plain or monai_trt (default: all)")
    add("--quick", action="store_true", help="small networks and inputs, for a machine without a GPU")
    add("--jobs", type=int, default=1, metavar="N", help="workloads to prepare at once; they are timed one by one")
    add("--json", type=Path, metavar="FILE", help="also write the results here")


def run(args: argparse.Namespace) -> None:
    import torch

    from monai_trt.bench.report import table, write_json
    from monai_trt.bench.runners import RUNNERS
    from monai_trt.bench.suite import run_benchmark
    from monai_trt.bench.workloads import QUICK, WORKLOADS, Setting

    works = _chosen("workload", args.work or (QUICK if args.quick else WORKLOADS), WORKLOADS)
    runners = _chosen("runner", args.runner or RUNNERS, RUNNERS)
    if args.jobs < 1:
        raise CommandError("--jobs must be at least 1")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        raise CommandError(f"--json {args.json} must name a file in a folder that exists")
    if not args.quick and not torch.cuda.is_available():
        raise CommandError("the full-size workloads need a GPU. Add --quick to measure small ones on the CPU")
    setting = Setting(torch.device("cuda" if torch.cuda.is_available() else "cpu"), args.quick)
    results = run_benchmark(works, runners, setting, args.jobs)
    print(table(results))
    if args.json:
        write_json(args.json, results, setting)


def _chosen(what: str, names: Collection[str], valid: Collection[str]) -> list[str]:
    if wrong := [name for name in names if name not in valid]:
        raise unknown(what, wrong[0], valid)
    return [name for name in valid if name in names]
