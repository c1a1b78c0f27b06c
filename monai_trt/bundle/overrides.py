"""Command-line overrides, read as the kind of value that they replace."""

from typing import Any

from monai_trt.values import literal


def like(old: Any, new: Any) -> Any:
    """`new`, with text turned into a number or a bool wherever `old` has one.

    Fire leaves `false` and a quoted number as text, and the text "false" counts as true.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: like(old.get(key), value) for key, value in new.items()}
    if isinstance(old, list) and isinstance(new, list | tuple) and old:
        return type(new)(like(old[min(index, len(old) - 1)], item) for index, item in enumerate(new))
    return literal(new) if isinstance(old, int | float) else new
