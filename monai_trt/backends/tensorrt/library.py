"""Imports the TensorRT that is installed, points polygraphy at it, and keeps its log for our errors."""

import importlib
import importlib.util
import logging
import sys
from collections import deque
from typing import Any

from polygraphy import config

IS_RTX = bool(config.USE_TENSORRT_RTX) or (
    importlib.util.find_spec("tensorrt") is None and importlib.util.find_spec("tensorrt_rtx") is not None
)
trt: Any = importlib.import_module("tensorrt_rtx" if IS_RTX else "tensorrt")

if not IS_RTX and tuple(map(int, trt.__version__.split(".")[:2])) < (10, 12):
    raise ImportError(f"version {trt.__version__} is older than 10.12")

# polygraphy picks its TensorRT when it is first imported, which MONAI has done by now.
config.USE_TENSORRT_RTX = IS_RTX
for _name, _module in list(sys.modules.items()):
    if _name.startswith("polygraphy.") and "lazy_import_trt" in vars(_module) and "trt" in vars(_module):
        vars(_module)["trt"] = trt


class _Log(trt.ILogger):
    def __init__(self) -> None:
        super().__init__()
        self._errors: deque[str] = deque(maxlen=12)

    def log(self, severity: Any, message: str) -> None:
        if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
            self._errors.append(message[:1000])
        if severity != trt.ILogger.VERBOSE:
            logging.getLogger("monai_trt.tensorrt").debug(message)

    def take(self) -> str:
        """The errors since the last call, to end a message with."""
        errors = "".join(f"\n  {line}" for line in self._errors)
        self._errors.clear()
        return f" TensorRT's log:{errors}\n" if errors else ""


LOG = _Log()

# TensorRT has one logger a process, and holds no reference to it.
_polygraphy: Any = importlib.import_module("polygraphy.backend.trt.util")
_earlier_logger, _polygraphy.TRT_LOGGER = _polygraphy.TRT_LOGGER, LOG
