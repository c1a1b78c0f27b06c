"""One JSON file a model, in the layout of MONAI's `ConfigParser`: its networks, schedulers and defaults."""

import inspect
import json
import pydoc
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from monai.bundle import ComponentLocator, ConfigComponent, ConfigParser
from monai.networks.schedulers import DDIMScheduler, DDPMScheduler, RFlowScheduler

from monai_trt.maisi.errors import MaisiError, first_line

Definition = dict[str, Any]

_REQUIRED = ("diffusion_unet_def", "autoencoder_def", "noise_scheduler")
# What a network config leaves to other files, and so takes from the published model of its kind.
_DEFAULTS = ("output_size", "max_output_size", "spacing", "num_inference_steps", "trained_")
_LOCATOR = ComponentLocator()  # shared, since each new one searches all of MONAI


def read_definition(model: str) -> Definition:
    """`model` is the name of one of ours, or the path of a network config."""
    known = {file.name.removesuffix(".json"): file for file in files(__name__).iterdir() if file.name.endswith(".json")}
    if model in known:
        own = json.loads(known[model].read_bytes())
        return _without_nulls((read_definition(own.pop("extends")) if "extends" in own else {}) | own)
    if not Path(model).is_file():
        raise MaisiError(f"unknown model {model!r}: choose from {', '.join(sorted(known))}, or give a JSON file")
    return _read_config(Path(model))


def instantiate(definition: Definition, key: str, **overrides: Any) -> Any:
    """Make the object under `key`, with some of its arguments replaced."""
    return _parse({**definition, key: {**definition[key], **overrides}}, key)


def argument(definition: Definition, key: str, name: str) -> Any:
    """One argument of the object under `key`, which is not made. `None` if its class takes no such argument."""
    if name in definition[key]:
        return _value(json.dumps(definition), f"{key}::{name}")
    parameter = inspect.signature(_class_of(definition, key)).parameters.get(name)
    return None if parameter is None or parameter.default is parameter.empty else parameter.default


def _read_config(file: Path) -> Definition:
    try:
        config = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise MaisiError(f"cannot read the model {file} as JSON: {first_line(error)}") from error
    config = _without_nulls(config) if isinstance(config, dict) else {}
    if missing := [key for key in _REQUIRED if key not in config]:
        raise MaisiError(f"the model {file} has no {missing[0]}. Give a network config, like config_network_rflow.json")
    classes = {key: _class_of(config, key) for key in config if key.endswith(("_def", "noise_scheduler"))}
    for key, kind in classes.items():
        if key.endswith("scheduler") and not issubclass(kind, RFlowScheduler | DDPMScheduler | DDIMScheduler):
            raise MaisiError(f"the model's {key} must be RFlowScheduler, DDPMScheduler or DDIMScheduler")
    published = read_definition("rflow" if issubclass(classes["noise_scheduler"], RFlowScheduler) else "ddpm")
    definition = {key: value for key, value in published.items() if key.startswith(_DEFAULTS)} | config
    _check_numbers(definition)
    return definition


def _check_numbers(definition: Definition) -> None:
    """Those that are read before any network is made, which would otherwise fail far from the cause."""
    values: list[tuple[str, Any, int | None]] = [(key, definition[key], 3) for key in ("output_size", "spacing")]
    values.append(("num_inference_steps", [definition["num_inference_steps"]], 1))
    values.append(("num_train_timesteps", [argument(definition, "noise_scheduler", "num_train_timesteps")], 1))
    values += [(f"num_channels of {key}", argument(definition, key, "num_channels"), None) for key in _REQUIRED[:2]]
    for name, value, count in values:
        are_numbers = isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value)
        if not are_numbers or count not in (None, len(value)):
            wanted = {1: "a number", 3: "three numbers", None: "a list of numbers"}[count]
            raise MaisiError(f"the model's {name} must be {wanted}")


def _class_of(definition: Definition, key: str) -> type:
    if not ConfigComponent.is_instantiable(definition[key]):
        raise MaisiError(f"the model's {key} has no _target_ to name its class")
    target = definition[key]["_target_"]
    try:
        found = pydoc.locate(ConfigComponent(definition[key], locator=_LOCATOR).resolve_module_name())
    except (pydoc.ErrorDuringImport, ValueError):
        found = None
    if not isinstance(found, type):
        raise MaisiError(f"cannot import the class {target} of the model's {key}. Put its package on PYTHONPATH")
    return found


@lru_cache(256)
def _value(definition: str, item: str) -> Any:
    """Remembered, since each new mask asks again while the GPU waits."""
    return _parse(json.loads(definition), item)


def _parse(definition: Definition, item: str) -> Any:
    parser = ConfigParser(definition)
    parser.locator = _LOCATOR
    try:
        return parser.get_parsed_content(item)
    except (KeyError, RuntimeError, ValueError) as error:
        raise MaisiError(f"cannot make the model's {item}: {first_line(error.__cause__ or error)}") from error


def _without_nulls(definition: Definition) -> Definition:
    return {key: value for key, value in definition.items() if value is not None}
