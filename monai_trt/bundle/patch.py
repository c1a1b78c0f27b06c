"""Puts our `trt_compile` and `TrtHandler` in the place of MONAI's."""

from importlib import import_module

from monai_trt.api import trt_compile
from monai_trt.bundle.handler import TrtHandler

_REPLACEMENTS = (
    ("monai.networks", trt_compile),
    ("monai.networks.trt_compiler", trt_compile),
    ("monai.handlers", TrtHandler),
    ("monai.handlers.trt_handler", TrtHandler),
    ("monai.handlers.trt_handler", trt_compile),  # for MONAI's own class, where it was imported earlier
)


def install() -> None:
    """Makes `monai.networks.trt_compile` and `monai.handlers.TrtHandler` ours, for the rest of the process."""
    for module, replacement in _REPLACEMENTS:
        setattr(import_module(module), replacement.__name__, replacement)
