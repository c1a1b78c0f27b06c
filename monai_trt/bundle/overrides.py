"""Command-line overrides, read as the kind of value that they replace."""

import json
from contextlib import suppress
from typing import Any


def like(old: Any, new: Any) -> Any:
    """`new`, with text turned into a number or a bool wherever `old` has one.

    Fire leaves `false` and a quoted number as text, and the text "false" counts as true.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: like(old.get(key), value) for key, value in new.items()}
    if isinstance(old, list) and isinstance(new, list | tuple) and old:
        return type(new)(like(old[min(index, len(old) - 1)], item) for index, item in enumerate(new))
    if isinstance(old, int | float) and isinstance(new, str):
        with suppress(ValueError):
            if isinstance(value := json.loads(new.lower()), int | float):
                return value
    return new
