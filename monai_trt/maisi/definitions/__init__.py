"""One JSON file a model, in the layout of MONAI's `ConfigParser`: its networks, scheduler and defaults."""

import json
from importlib.resources import files
from typing import Any

from monai.bundle import ConfigParser

from monai_trt.maisi.errors import MaisiError

Definition = dict[str, Any]


def read_definition(model: str) -> Definition:
    known = {file.name.removesuffix(".json"): file for file in files(__name__).iterdir() if file.name.endswith(".json")}
    if model not in known:
        raise MaisiError(f"unknown model {model!r}: choose from {', '.join(sorted(known))}")
    return json.loads(known[model].read_text(encoding="utf-8"))


def instantiate(definition: Definition, key: str, **overrides: Any) -> Any:
    """Make the object under `key`, with some of its arguments replaced."""
    return ConfigParser({**definition, key: {**definition[key], **overrides}}).get_parsed_content(key)


def argument(definition: Definition, key: str, name: str) -> Any:
    """One argument of the object under `key`, with references followed. The object is not made."""
    return ConfigParser(definition).get_parsed_content(f"{key}::{name}")
