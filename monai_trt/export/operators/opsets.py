"""The operators on both sides of a translation."""

from collections.abc import Callable
from typing import Any

import onnxscript
import torch

Translations = dict[Any, Callable[..., Any]]

aten: Any = torch.ops.aten
# onnxscript's annotations do not allow for the numbers and lists that the exporter turns into constants.
op: Any = onnxscript.opset18
op23: Any = onnxscript.opset23
