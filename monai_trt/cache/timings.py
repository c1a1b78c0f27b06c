"""Times that were measured on a GPU, kept so that the next network with such a layer need not measure them."""

import json
from collections.abc import Callable
from contextlib import suppress

import xxhash

from monai_trt.cache.key import library_versions
from monai_trt.options import user_cache


def remembered(key: object, environment: dict[str, str], measure: Callable[[], list[float]]) -> list[float]:
    """A file that is lost or half written only costs a measurement."""
    file = user_cache() / "timings" / xxhash.xxh3_128_hexdigest(repr([key, environment, library_versions()]).encode())
    with suppress(OSError, ValueError, TypeError):
        return [float(seconds) for seconds in json.loads(file.read_bytes())]
    times = measure()
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(times))
    return times
