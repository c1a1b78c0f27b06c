"""From a module and a call to an ONNX graph, with no forward pass on real data.

`probe` learns what the call returns and whether an engine can stand in for it; `capture` exports it in fp32;
`lowered` gives that graph in the engine's precision.
"""

from .capture import Graph, capture
from .failure import TraceFailure
from .precision import Precision, lowered, products
from .probe import Probe, faked, probe
from .quiet import quiet
from .stages import split_stages

__all__ = [
    "Graph",
    "Precision",
    "Probe",
    "TraceFailure",
    "capture",
    "faked",
    "lowered",
    "probe",
    "products",
    "quiet",
    "split_stages",
]
