"""The record that goes with a plan's bytes: what it takes, what it returns and how it was checked."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from monai_trt.call import tree
from monai_trt.call.conditions import Conditions
from monai_trt.call.scales import ScaleRange
from monai_trt.plan.interface import Interface
from monai_trt.plan.reads import Reads

_NO_NOTES = tree.Branch(dict, (), ())


@dataclass(frozen=True)
class Output:
    """One tensor that comes out of an engine, as PyTorch would have returned it."""

    name: str
    dtype: torch.dtype
    shape: list[int | str]
    on_host: bool  # though the engine may run on a GPU
    differentiable: bool
    metadata_of: int | None  # the MetaTensor input whose affine and meta it takes
    written_to: int | None  # the input that forward() overwrites with it


@dataclass(frozen=True)
class Manifest:
    """All that is stored about a plan. Its fields are the keys of the JSON, so a new one needs a default."""

    backend: str
    precision: str
    inputs: dict[str, torch.dtype]  # as the engine takes them
    outputs: tuple[Output, ...]
    returns: tree.Tree
    conditions: Conditions
    environment: dict[str, str] = field(default_factory=dict)  # library versions and the GPU's model
    sources: dict[str, str] = field(default_factory=dict)  # digests of what `reads` covers, but for the weights
    fp32_layers: tuple[str, ...] = ()  # that a repair took out of the reduced precision
    hoisted: tuple[str, ...] = ()  # the inputs of the steps that run only once
    error: float | None = None  # the largest that verification saw
    tolerance: float | None = None  # that it was held to
    speedup: float | None = None  # PyTorch's time over the engine's, when it was built
    provisional: bool = False  # it has yet to be verified on a varied input
    scales: ScaleRange = field(default_factory=ScaleRange)  # of the inputs, as far as verification vouches for them
    headroom: float | None = None  # the least factor by which verification saw activations stay below fp16's limit
    gives_non_finite: bool = False  # verification saw it do so where PyTorch does too
    decisions: tuple[str, ...] = ()  # the sites whose operands are further outputs of the engine
    checks: Sequence[dict[str, Any]] = ()  # the bounds that its inputs and further outputs must keep, as indices do
    separates_samples: bool = False  # its graph proves that no sample's result depends on another
    reads: Reads = field(default_factory=Reads)
    notes: tree.Branch = _NO_NOTES  # the attributes that each call assigns, by their dotted names
    caches: tuple[str, ...] = ()  # those that only a first call fills
    interface: Interface | None = None  # for `load`
    origin: dict[str, str] = field(default_factory=dict)  # digests of the key's parts, to tell which one differs

    def to_json(self) -> dict[str, Any]:
        """Returns the manifest as plain JSON values."""
        return asdict(replace(self, returns=tree.Leaf(0), notes=_NO_NOTES, reads=Reads())) | {
            "inputs": {name: _dtype_name(dtype) for name, dtype in self.inputs.items()},
            "outputs": [vars(output) | {"dtype": _dtype_name(output.dtype)} for output in self.outputs],
            "returns": tree.to_json(self.returns),
            "notes": tree.to_json(self.notes),
            "reads": self.reads.to_json(),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Manifest":
        """Reads the result of `to_json`. Raises LookupError if this process lacks a class of the result."""
        scales = data.get("scales", {})
        decoded: dict[str, Any] = {
            "inputs": {name: getattr(torch, dtype) for name, dtype in data["inputs"].items()},
            "outputs": tuple(Output(**item | {"dtype": getattr(torch, item["dtype"])}) for item in data["outputs"]),
            "returns": tree.from_json(data["returns"]),
            "notes": tree.from_json(data["notes"]) if data.get("notes") else _NO_NOTES,
            "caches": tuple(data.get("caches", ())),
            "fp32_layers": tuple(data["fp32_layers"]),
            "hoisted": tuple(data["hoisted"]),
            "conditions": Conditions(**data["conditions"]),
            "scales": ScaleRange(
                scales.get("limits", {}), tuple(scales.get("misses", ())), tuple(scales.get("varying", ()))
            ),
            "decisions": tuple(data.get("decisions", ())),
            "reads": Reads.from_json(data.get("reads", {})),
            "interface": Interface(**data["interface"]) if data.get("interface") else None,
        }
        return cls(**data | decoded)

    @classmethod
    def from_json_alone(cls, data: dict[str, Any]) -> "Manifest":
        """Reads a manifest without `returns` and `notes`, whose classes this process may not have."""
        return cls.from_json(data | {"returns": tree.to_json(tree.Leaf(0)), "notes": None})


def decision_names(count: int) -> list[str]:
    """Returns the names of the engine's outputs that follow those of forward(). No input can be named so."""
    return [f"decision.{index}" for index in range(count)]


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
