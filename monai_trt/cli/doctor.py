"""Show what is installed, which backend would run, and what is missing."""

import argparse
import platform
import shutil
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec

from monai_trt import __version__
from monai_trt.cli.errors import CommandError

# Distribution and module. Any of several distributions may bring a module, so its presence is what counts.
_REQUIRED = {
    "torch": "torch",
    "monai": "monai",
    "onnx": "onnx",
    "onnx-ir": "onnx_ir",
    "onnxscript": "onnxscript",
    "onnxruntime": "onnxruntime",
    "polygraphy": "polygraphy",
    "pytorch-ignite": "ignite",
    "fire": "fire",
    "pyyaml": "yaml",
    "nibabel": "nibabel",
    "isal": "isal",
    "scikit-image": "skimage",
    "huggingface-hub": "huggingface_hub",
}
_TENSORRT = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> None:
    _show("monai-trt", __version__)
    _show("python", platform.python_version())
    for name, module in (_REQUIRED | _TENSORRT).items():
        _show(name, _version(name) if find_spec(module) else "not installed")
    if missing := [name for name, module in _REQUIRED.items() if not find_spec(module)]:
        raise CommandError(f"packages are missing. Run `pip install {' '.join(missing)}`")
    for label, text in _hardware():
        _show(label, text)


def _show(label: str, text: str) -> None:
    print(f"{label:16}{text}")


def _version(name: str) -> str:
    for distribution in (name, f"{name}-gpu", f"{name}-weekly", f"{name}-cu13", f"{name}-cu12"):
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return "installed"


def _hardware() -> Iterator[tuple[str, str]]:
    import torch

    from monai_trt import TrtCompileError
    from monai_trt.backends import INSTALL_TENSORRT, choose_backend

    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    for index, gpu in enumerate(gpus):
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        yield f"GPU {index}", f"{gpu.name}, {memory}, compute capability {gpu.major}.{gpu.minor}"
    if gpus:
        try:
            backend = choose_backend("tensorrt", torch.device("cuda", 0))
            library, version = next(iter(backend.environment().items()))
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
    if not any(find_spec(module) for module in _TENSORRT.values()):
        yield "on a GPU", f"TensorRT is needed too. {INSTALL_TENSORRT}"
