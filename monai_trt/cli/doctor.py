"""Show what is installed, which backend would run, and what is missing."""

import argparse
import platform
import shutil
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata

from packaging.requirements import Requirement

from monai_trt import __version__
from monai_trt.cli.errors import CommandError

_TENSORRT = ("tensorrt", "tensorrt-rtx")
_VARIANTS = ("", "-gpu", "-weekly", "-cu13", "-cu12")  # of a distribution's name, which bring the same module


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> None:
    _show("monai-trt", __version__)
    _show("python", platform.python_version())
    versions = {name: _version(name) for name in (*_dependencies(), *_TENSORRT)}
    for name, version in versions.items():
        _show(name, version or "not installed")
    if missing := [name for name, version in versions.items() if not version and name not in _TENSORRT]:
        raise CommandError(f"packages are missing. Run `pip install {' '.join(missing)}`")
    for label, text in _hardware():
        _show(label, text)


def _show(label: str, text: str) -> None:
    print(f"{label:15} {text}")


def _dependencies() -> list[str]:
    try:
        requirements = map(Requirement, metadata.requires("monai-trt") or ())
    except metadata.PackageNotFoundError:
        _show("dependencies", "unknown, as monai-trt runs from a checkout. `pip install .` there installs them")
        return []
    return [item.name for item in requirements if not item.marker or item.marker.evaluate({"extra": ""})]


def _version(name: str) -> str | None:
    for variant in _VARIANTS:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name + variant)
    return None


def _hardware() -> Iterator[tuple[str, str]]:
    import torch

    from monai_trt import TrtCompileError
    from monai_trt.diagnostics.machine import INSTALL_TENSORRT, backend_environment

    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    for index, gpu in enumerate(gpus):
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        yield f"GPU {index}", f"{gpu.name}, {memory}, compute capability {gpu.major}.{gpu.minor}"
    if gpus:
        try:
            library, version = next(iter(backend_environment("tensorrt", torch.device("cuda", 0)).items()))
            yield "backend", f"tensorrt ({library} {version}) for CUDA tensors; onnxruntime for CPU tensors"
        except TrtCompileError as error:
            yield "backend", "none for CUDA tensors, which stay in PyTorch; onnxruntime for CPU tensors"
            yield "to do", str(error)
        return

    yield "GPU", "none" if torch.version.cuda else "none: this build of PyTorch has no CUDA"
    yield "backend", "onnxruntime, in fp32 on the CPU"
    if shutil.which("nvidia-smi"):
        cure = "Update the driver, or check CUDA_VISIBLE_DEVICES" if torch.version.cuda else "Install its CUDA build"
        yield "to do", f"NVIDIA's driver is installed, but PyTorch sees no GPU. {cure}."
    if not any(map(_version, _TENSORRT)):
        yield "on a GPU", f"TensorRT is needed too. {INSTALL_TENSORRT}"
