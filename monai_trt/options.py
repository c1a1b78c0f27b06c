"""The `args` dict, checked once into a frozen dataclass."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from monai_trt.errors import OptionError, unknown
from monai_trt.values import brief, check_extent, choice, flag, integer, items, literal, mapping, number

Shape = tuple[int, ...]
Profile = dict[str, tuple[Shape, ...]]  # input name -> (min, opt, max)

# Keys of torch.onnx.export and of MONAI's convert_to_onnx, which our one exporter has no use for.
_IGNORED_EXPORT_ARGS = """
    artifacts_dir atol constant_size_threshold custom_opsets device do_constant_folding dump_exported_program
    dynamic_axes dynamic_shapes dynamo export_params external_data fallback filename input_names inputs
    keep_initializers_as_inputs optimize ort_provider output_names profile report rtol use_ort use_trace verbose verify
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Options:
    precision: str = "fp16"
    method: str = "onnx"
    input_names: tuple[str, ...] | None = None
    output_names: tuple[str, ...] = ()
    output_lists: tuple[int, ...] = ()
    export_args: dict[str, Any] = field(default_factory=dict)
    build_args: dict[str, Any] = field(default_factory=dict)
    input_profiles: tuple[Profile, ...] = ()
    dynamic_batchsize: tuple[int, ...] = ()
    use_cuda_graph: bool = False
    timestamp: float = 0.0
    fallback: bool = False
    forward_override: None = None
    backend: str = "auto"
    verify: bool = True
    tolerance: float | None = None
    hoist: tuple[str, ...] = ()
    max_engines: int = 8
    kernels: str = "auto"
    is_part: bool = False  # no key of `args`: the hook was placed by a parent that failed
    build: bool = True
    max_builds: int | None = None
    dynamic: bool = True

    def notes(self) -> list[str]:
        """What was accepted but has no effect."""
        notes = []
        if self.method == "torch_trt":
            notes.append("method='torch_trt' is served through ONNX.")
        elif ignored := sorted(self.export_args.keys() - {"opset_version"}):
            notes.append(f"export_args {', '.join(ignored)} ignored: there is one exporter.")
        return notes


def user_cache() -> Path:
    """Where plans and downloads go that have no other place."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "monai-trt")


def parse_options(args: Mapping[str, Any] | None) -> Options:
    """Checks `args`. Values may be spelled as in config files and on command lines: "FP16", "4", "true"."""
    if not isinstance(args, Mapping | None):
        raise OptionError(f"args must be a dict, not {type(args).__name__}. Pass a submodule's name as submodule=.")
    values = {}
    for key, value in (args or {}).items():
        if key not in _PARSERS:
            raise unknown("option", key, _PARSERS)
        try:
            check_extent(value)
            if value is not None:
                values[key] = _PARSERS[key](value)
        except (TypeError, ValueError) as error:
            raise OptionError(f"Option {key!r} cannot be {brief(value)}: {error}.") from None
    options = Options(**values)
    if options.dynamic_batchsize and options.input_profiles:
        raise OptionError("dynamic_batchsize and input_profiles are both set. Keep one of them.")
    if options.method == "onnx":  # the other method's export_args are Torch-TensorRT's
        valid = ["opset_version", *_IGNORED_EXPORT_ARGS]
        if wrong := [key for key in options.export_args if key not in valid]:
            raise unknown("key of export_args", wrong[0], valid)
    return options


def _tolerance(value: Any) -> float:
    if (tolerance := number(value)) <= 0:
        raise ValueError("it must be above 0")
    return tolerance


def _names(value: Any) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else items(value)
    if not all(isinstance(name, str) for name in names) or len(set(names)) != len(names):
        raise ValueError("it must be a list of distinct names")
    return tuple(str.__str__(name) for name in names)  # a string enum counts as its value


def _export_args(value: Any) -> dict[str, Any]:
    args = mapping(value)
    if (opset := args.pop("opset_version", None)) is not None:
        args["opset_version"] = integer(opset, least=1)
    return args


def _build_args(value: Any) -> dict[str, Any]:
    return {key: literal(item) for key, item in mapping(value).items()}


def _output_lists(value: Any) -> tuple[int, ...]:
    groups = [items(group) for group in items(value)]
    sizes = tuple(integer(group[0], least=-1) if group else 0 for group in groups)
    if any(len(group) > 1 for group in groups) or sizes.count(-1) > 1:
        raise ValueError("each group must be [], [n] or, at most once, [-1]")
    return sizes


def _batch_range(value: Any) -> tuple[int, ...]:
    sizes = tuple(integer(size, least=0) for size in items(value))
    if sizes and (len(sizes) != 3 or sorted(sizes) != list(sizes)):
        raise ValueError("it must be [min, opt, max] with min <= opt <= max")
    return sizes


def _shape_range(value: Any) -> tuple[Shape, ...]:
    shapes = tuple(tuple(integer(size, least=0) for size in items(shape)) for shape in items(value))
    same_rank = len(shapes) == 3 and len({len(shape) for shape in shapes}) == 1
    if not same_rank or any(sorted(sizes) != list(sizes) for sizes in zip(*shapes, strict=True)):
        raise ValueError("each input needs three shapes of one rank, [min, opt, max], with min <= opt <= max")
    return shapes


def _profiles(value: Any) -> tuple[Profile, ...]:
    return tuple({name: _shape_range(shapes) for name, shapes in mapping(item).items()} for item in items(value))


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "precision": partial(choice, choices=("fp32", "tf32", "fp16", "bf16")),
    "method": partial(choice, choices=("onnx", "torch_trt")),
    "input_names": _names,
    "output_names": _names,
    "output_lists": _output_lists,
    "export_args": _export_args,
    "build_args": _build_args,
    "input_profiles": _profiles,
    "dynamic_batchsize": _batch_range,
    "use_cuda_graph": flag,
    "timestamp": number,
    "fallback": flag,
    "forward_override": lambda _: None,
    "backend": partial(choice, choices=("auto", "tensorrt", "onnxruntime")),
    "verify": flag,
    "tolerance": _tolerance,
    "build": flag,
    "dynamic": flag,
    "hoist": _names,
    "kernels": partial(choice, choices=("auto", "portable", "none")),
    "max_builds": partial(integer, least=1),
    "max_engines": partial(integer, least=1),
}
OPTION_NAMES = frozenset(_PARSERS)
