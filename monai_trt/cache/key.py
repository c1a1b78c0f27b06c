"""A plan's key: a prefix that is known before any export, and a suffix that tells its siblings apart."""

import json
from importlib.metadata import version

import monai
import torch
import xxhash

from ..contents import Contents
from ..options import Options
from ..plan import Plan
from ..signature import Family
from ..version import VERSION

KEY_PATTERN = "[0-9a-f]{32}"

# The options that change a plan, or what it was held to.
_OPTIONS = (
    "precision",
    "hoist",
    "is_part",
    "input_names",
    "build_args",
    "input_profiles",
    "dynamic_batchsize",
    "verify",
    "tolerance",
)


def library_versions() -> dict[str, str]:
    return {
        "monai-trt": VERSION,
        "monai": monai.__version__,
        "torch": str(torch.__version__),
        "onnxscript": version("onnxscript"),
    }


def family_prefix(weights: str, family: Family, options: Options, environment: dict[str, str]) -> str:
    """`weights` is the digest of the module's contents."""
    settings = {name: getattr(options, name) for name in _OPTIONS} | {"opset": options.export_args.get("opset_version")}
    return Contents([weights, family, settings, environment]).digest()[:24]


def plan_key(prefix: str, plan: Plan) -> str:
    """Plans of one family differ in the shapes and floats that they admit, and in the code that they traced."""
    details = json.dumps([vars(plan.conditions), plan.sources], sort_keys=True)
    return prefix + xxhash.xxh32_hexdigest(details.encode())
