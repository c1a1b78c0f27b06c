"""The record that goes with a plan's bytes: what it takes, what it returns and how it was checked."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from monai_trt.call import tree
from monai_trt.call.conditions import Conditions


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
    backend: str
    precision: str
    inputs: dict[str, torch.dtype]  # as the engine takes them
    outputs: tuple[Output, ...]
    returns: tree.Tree
    conditions: Conditions
    environment: dict[str, str] = field(default_factory=dict)  # library versions and the GPU's model
    sources: dict[str, str] = field(default_factory=dict)  # digests of the user's code and the variables that it read
    fp32_layers: tuple[str, ...] = ()  # that a repair took out of the reduced precision
    hoisted: tuple[str, ...] = ()  # the inputs of its first stage, if it has two
    error: float | None = None  # the largest that verification saw
    provisional: bool = False  # it has yet to be verified on a varied input

    def to_json(self) -> dict[str, Any]:
        return asdict(replace(self, returns=tree.Leaf(0))) | {
            "inputs": {name: _dtype_name(dtype) for name, dtype in self.inputs.items()},
            "outputs": [vars(output) | {"dtype": _dtype_name(output.dtype)} for output in self.outputs],
            "returns": tree.to_json(self.returns),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Manifest":
        decoded: dict[str, Any] = {
            "inputs": {name: getattr(torch, dtype) for name, dtype in data["inputs"].items()},
            "outputs": tuple(Output(**item | {"dtype": getattr(torch, item["dtype"])}) for item in data["outputs"]),
            "returns": tree.from_json(data["returns"]),
            "fp32_layers": tuple(data["fp32_layers"]),
            "hoisted": tuple(data["hoisted"]),
            "conditions": Conditions(**data["conditions"]),
        }
        return cls(**data | decoded)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
