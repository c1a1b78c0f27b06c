"""One line that runs MONAI networks on TensorRT, checked against PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from monai_trt.errors import (
    BuildError,
    CacheError,
    ExportError,
    OptionError,
    RunError,
    ShapeError,
    TrtCompileError,
    VerifyError,
)
from monai_trt.version import VERSION as __version__

if TYPE_CHECKING:
    from monai_trt.api import Status, prepare, release, status, trt_compile, uncompile
    from monai_trt.bundle.handler import TrtHandler
    from monai_trt.bundle.patch import install

__all__ = [
    "BuildError",
    "CacheError",
    "ExportError",
    "OptionError",
    "RunError",
    "ShapeError",
    "Status",
    "TrtCompileError",
    "TrtHandler",
    "VerifyError",
    "__version__",
    "install",
    "prepare",
    "release",
    "status",
    "trt_compile",
    "uncompile",
]


def __getattr__(name: str) -> Any:
    """Imports on first use, since importing MONAI takes seconds and imports TensorRT."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = {"TrtHandler": ".bundle.handler", "install": ".bundle.patch"}.get(name, ".api")
    return getattr(import_module(home, __name__), name)
