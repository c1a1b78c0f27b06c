"""From a module and a call to an ONNX graph, with no forward pass on real data.

`probe` learns what the call returns and whether an engine can stand in for it; `capture` exports it.
"""

from .capture import Graph, Target, capture
from .failure import TraceFailure
from .probe import Probe, faked, probe

__all__ = ["Graph", "Probe", "Target", "TraceFailure", "capture", "faked", "probe"]
