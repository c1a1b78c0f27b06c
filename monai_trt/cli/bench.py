"""Measure speed, error and memory beside PyTorch and other compilers."""

import argparse
import importlib.util
import json
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from monai_trt.cli.errors import CommandError

_CHART_SUFFIXES = (".svg", ".png", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `bench`."""
    add = parser.add_argument
    add(
        "--work",
        nargs="+",
        metavar="NAME",
        help="workloads, such as unet-64 (default: all seeded ones, or two with --quick)",
    )
    add("--runner", nargs="+", metavar="NAME", help="runners, such as eager, plain or monai_trt (default: all)")
    add("--volumes", nargs="+", metavar="SIZE", help="whole MAISI volumes instead, such as 256 or 512x512x768")
    add("--bundles", nargs="+", metavar="NAME", help="whole scans instead, with predict: spleen or wholeBody")
    add("--nnunet", nargs="*", metavar="NAME", help="whole scans beside nnU-Net, such as one-fold (default: all)")
    add("--first-calls", nargs="*", metavar="NAME", help="first calls with empty caches, of workloads or a volume")
    add("--sizes", nargs="*", metavar="NAME", help="scans of many sizes: segresnet, nnunet or densenet (default: all)")
    add("--scans", type=int, nargs="+", metavar="N", help="the whole scans of each run (default for bundles: 20)")
    add("--baseline", type=int, metavar="N", help="those that the peer runs; 0 is none (default for bundles: 4)")
    add("--scan-size", metavar="SIZE", help="of whole scans, in voxels (default: 512x512x300)")
    add("--dicom", action="store_true", help="with --bundles, also run predict on the scans as DICOM")
    add("--quick", action="store_true", help="small networks and inputs, for a machine without a GPU")
    add("--jobs", type=int, metavar="N", help="processes that prepare at once (default: 1, or 2 with --quick)")
    add("--profile", action="store_true", help="also list the slowest layers of our engines")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--chart", type=Path, metavar="FILE", help="also draw them, as .svg, .png or .pdf")


def run(args: argparse.Namespace) -> None:
    """Runs the chosen benchmarks and prints their tables. Raises a `CommandError` if nothing could be measured."""
    from monai_trt.bench import report
    from monai_trt.bench.runners import RUNNERS
    from monai_trt.bench.suite import run_benchmark
    from monai_trt.bench.workloads import QUICK, SEEDED, WORKLOADS

    if args.first_calls is not None or args.sizes is not None:
        return _measure_waiting(args)
    if (
        args.bundles
        or args.nnunet is not None
        or args.scans
        or args.dicom
        or args.scan_size
        or args.baseline is not None
    ):
        return _measure_scans(args)
    default = () if args.volumes else QUICK if args.quick else SEEDED
    works = _chosen("workload", args.work or default, WORKLOADS)
    runners = _chosen("runner", args.runner or RUNNERS, RUNNERS)
    _check(args, runners if works else [])
    _download(works, args.quick)
    setting = _setting(args)

    volumes = _measure_volumes(args.volumes, setting, "compile" in runners) if args.volumes else []
    results = run_benchmark(works, runners, setting, args.jobs or (2 if args.quick else 1))
    if results:
        print(report.table(results), *(report.layer_table(item) for item in results if item.layers), sep="\n\n")
    if args.json:
        report.write_json(args.json, results, volumes, setting)
    measured = {result.runner for result in results if result.ms is not None}
    if not measured and all(volume.reason for volume in volumes):
        raise CommandError("nothing could be measured, for the reasons above")
    if args.chart:
        from monai_trt.bench.chart import write_chart

        if "eager" not in measured or len(measured) < 2:
            raise CommandError("--chart needs times for eager and one more runner. The reasons for none are above")
        write_chart(args.chart, results, report.environment(setting).get("gpu", "CPU"))


def _download(works: list[str], quick: bool) -> None:
    from monai_trt.bench.trained import CHECKPOINTS

    for name in filter(CHECKPOINTS.__contains__, works):
        if quick:
            raise CommandError(f"{name} has only its full size. Leave out --quick")
        if not importlib.util.find_spec("safetensors"):
            raise CommandError(f"{name} needs safetensors. Run `pip install safetensors`")
        try:
            CHECKPOINTS[name].download()
        except Exception as error:  # the hub's client, its HTTP library and the disk each have errors of their own
            cause = f"{name} needs {CHECKPOINTS[name].repository} from huggingface.co ({type(error).__name__})"
            raise CommandError(f"{cause}. Check your connection, or measure {name.removesuffix('-trained')}") from error


def _setting(args: argparse.Namespace) -> Any:
    import torch

    from monai_trt.bench.workloads import Setting

    return Setting(torch.device("cuda" if torch.cuda.is_available() else "cpu"), args.quick, args.profile)


def _chosen(what: str, names: Collection[str], valid: Collection[str]) -> list[str]:
    if wrong := [name for name in names if name not in valid]:
        raise CommandError(f"unknown {what} {wrong[0]!r}: choose from {', '.join(map(repr, valid))}")
    return [name for name in valid if name in names]


def _check(args: argparse.Namespace, runners: list[str]) -> None:
    if args.jobs is not None and args.jobs < 1:
        raise CommandError("--jobs must be at least 1")
    for flag, file in (("--json", args.json), ("--chart", args.chart)):
        if file and (file.is_dir() or not file.parent.is_dir()):
            raise CommandError(f"{flag} {file} must name a file in a folder that exists")
    if args.profile and "monai_trt" not in runners:
        raise CommandError("--profile needs a workload and the runner monai_trt")
    if args.chart and args.chart.suffix.lower() not in _CHART_SUFFIXES:
        raise CommandError(f"--chart {args.chart} must end in one of {', '.join(_CHART_SUFFIXES)}")
    if args.chart and ("eager" not in runners or len(runners) < 2):
        raise CommandError("--chart needs a workload, the runner eager and one more")
    if args.chart and not importlib.util.find_spec("matplotlib"):
        raise CommandError("--chart needs matplotlib. Run `pip install matplotlib`")


def _measure_volumes(sizes: list[str], setting: Any, compiles: bool) -> list[Any]:
    from monai_trt.bench.report import volume_table
    from monai_trt.bench.volumes import measure_volumes, parse_size, size_name
    from monai_trt.maisi.errors import MaisiError, SizeError

    if setting.small and not setting.quick:
        raise CommandError("--volumes needs a GPU. Add --quick to measure the demo model on the CPU")
    samples, steps = (2, 2) if setting.quick else (4, 30)
    results = []
    try:
        with tempfile.TemporaryDirectory() as cache:
            options = {"compiled": compiles and setting.device.type == "cuda", "model": setting.maisi, "steps": steps}
            for result in measure_volumes([*map(parse_size, sizes)], samples, Path(cache), **options):
                print(volume_table(result), end="\n\n", flush=True)
                results.append(result)
    except SizeError as error:
        cure = f"Try {size_name(error.nearest)}" if error.nearest else "Choose a smaller size"
        raise CommandError(f"--volumes: {error.cause}. {cure}") from error
    except MaisiError as error:
        raise CommandError(f"--volumes: {error}") from error
    return results


def _measure_waiting(args: argparse.Namespace) -> None:
    from monai_trt.bench import waiting
    from monai_trt.bench.report import environment
    from monai_trt.bench.workloads import QUICK, SAME_FOR_PEERS, SEEDED, WORKLOADS

    given = [name for name, value in vars(args).items() if value is not None and value is not False]
    if wrong := [name for name in given if name not in ("first_calls", "sizes", "quick", "json", "run", "rest")]:
        flag = wrong[0].replace("_", "-")
        raise CommandError(f"--first-calls and --sizes take only --quick and --json, not --{flag}")
    _check(args, [])
    usual = [*(QUICK if args.quick else (name for name in SEEDED if name not in SAME_FOR_PEERS)), waiting.VOLUME]
    first = _chosen(
        "workload", usual if args.first_calls == [] else args.first_calls or (), [*WORKLOADS, waiting.VOLUME]
    )
    _download(first, args.quick)
    sized = _chosen("workload", waiting.LENGTHS if args.sizes == [] else args.sizes or (), waiting.LENGTHS)
    setting = _setting(args)
    if first_calls := [waiting.measure_first_call(name, setting) for name in first]:
        print(waiting.first_call_table(first_calls), end="\n\n", flush=True)
    if sizes := [waiting.measure_sizes(name, setting) for name in sized]:
        print(waiting.sizes_table(sizes))
    if args.json:
        document = {"environment": environment(setting), "quick": args.quick}
        measured = {"first_calls": list(map(asdict, first_calls)), "sizes": list(map(asdict, sizes))}
        args.json.write_text(json.dumps(document | measured, indent=2) + "\n")
    if any(result.reason for result in first_calls) or any(result.reason for result in sizes):
        raise CommandError("not all could be measured, for the reasons above")


def _measure_scans(args: argparse.Namespace) -> None:
    from monai_trt.bench.report import environment
    from monai_trt.bench.scans import scan_table
    from monai_trt.bench.volumes import parse_size
    from monai_trt.maisi import MaisiError

    others = args.work or args.runner or args.volumes or args.chart or args.profile
    if others or bool(args.bundles) == (args.nnunet is not None) or (args.dicom and not args.bundles):
        raise CommandError(
            "--scans, --baseline and --scan-size need --bundles or else --nnunet, and --dicom needs --bundles. "
            "They also take only --quick, --jobs and --json"
        )
    _check(args, [])
    try:
        size = parse_size(args.scan_size or ("48x48x24" if args.quick else "512x512x300"))
    except MaisiError as error:
        raise CommandError(f"--scan-size: {error}") from error
    if min(*args.scans or [], *size) < 1 or (args.baseline or 0) < 0:
        raise CommandError("--scans and --scan-size must be at least 1, and --baseline at least 0")
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for measured in (_measure_bundles if args.bundles else _measure_nnunet)(args, size, Path(folder)):
            results += measured
            print(scan_table(measured), end="\n\n", flush=True)
    if args.json:
        document = {"environment": environment(_setting(args)), "quick": args.quick, "size": size}
        args.json.write_text(json.dumps(document | {"scans": list(map(asdict, results))}, indent=2) + "\n")
    if any(result.reason for result in results if result.runner.startswith("predict")):
        raise CommandError("predict could not be measured, for the reasons above")


def _measure_bundles(args: argparse.Namespace, size: tuple[int, ...], folder: Path) -> Iterator[list[Any]]:
    from monai_trt.bench.bundles import DESIGNS, write_export, write_scans
    from monai_trt.bench.scans import measure_scans

    bundles = _chosen("bundle", args.bundles, DESIGNS)
    counts, baseline = args.scans or [20], 4 if args.baseline is None else args.baseline
    files = write_scans(folder / "scans", size, max(*counts, baseline))
    series = write_export(folder / "export", files[: counts[0]]) if args.dicom else []
    for bundle in bundles:
        yield measure_scans(bundle, files, series, counts, baseline, folder, args.quick)


def _measure_nnunet(args: argparse.Namespace, size: tuple[int, ...], folder: Path) -> Iterator[list[Any]]:
    from monai_trt.bench.nnunet.setups import SETUPS

    names = _chosen("setup", args.nnunet or SETUPS, SETUPS)
    if args.scans and args.scans[1:]:
        raise CommandError("with --nnunet, --scans takes one number")
    if not importlib.util.find_spec("nnunetv2"):
        raise CommandError('--nnunet needs the package nnunetv2. In the clone, run `pip install ".[nnunet]"`')
    from monai_trt.bench.nnunet.suite import measure_nnunet

    given = {"scans": args.scans and args.scans[0], "baseline": args.baseline}
    counts = {name: count for name, count in given.items() if count is not None}
    setups = {name: replace(SETUPS[name], **counts) for name in names}
    yield from measure_nnunet(setups, size, folder, args.quick, args.jobs or 1)
