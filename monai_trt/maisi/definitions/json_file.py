"""A JSON file that a user hands in."""

import json
from pathlib import Path
from typing import Any

from monai_trt.values import TOO_DEEP, check_extent


def read_json(file: Path, most_kb: int) -> Any:
    """Raises OSError, or ValueError if the file is not JSON or is too large or too deep to work with."""
    if (size := file.stat().st_size) > 1000 * most_kb:
        raise ValueError(f"it has {size:,} bytes, and the limit is {most_kb:,} kB. Check that it is the right file")
    try:
        content = json.loads(file.read_bytes())
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    check_extent(content)
    return content
