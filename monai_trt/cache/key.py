"""A plan's key: a prefix that is known before any export, and a suffix that tells its siblings apart."""

import json
import re
from collections import defaultdict
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import monai
import torch
import xxhash

from monai_trt.options import Options
from monai_trt.plan.manifest import Manifest
from monai_trt.version import VERSION

PREFIX = 24  # digits
KEY_PATTERN = "[0-9a-f]{32}"
EXPORTERS = ("monai", "torch", "onnxscript")  # whose versions decide how a plan is made, but not how it runs
_SOURCES = "monai-trt sources"
_OWN_IMPORT = re.compile(rb"(?:from|import) monai_trt(\.\w+| import \([^)]*| import .*)")

# The options that change a plan, or what it was held to.
_OPTIONS = (
    "precision",
    "kernels",
    "hoist",
    "is_part",
    "input_names",
    "build_args",
    "input_profiles",
    "dynamic_batchsize",
    "dynamic",
    "verify",
    "tolerance",
)


def plan_sources(package: Path) -> dict[str, bytes]:
    """The code that makes and runs plans, by path: hook.py, and each module or whole folder that it comes to import."""
    files: dict[str, list[Path]] = defaultdict(list)
    for file in chain(package.rglob("*.py"), package.rglob("*.cu")):
        files[file.relative_to(package).parts[0].removesuffix(".py")].append(file)
    sources, names = {}, ["hook"]
    while names:
        for file in files.pop(names.pop(), ()):
            text = sources[file.relative_to(package).as_posix()] = file.read_bytes()
            names += re.findall(r"\w+", b" ".join(_OWN_IMPORT.findall(text)).decode())
    return sources


def sources_digest(package: Path) -> str:
    """A digest of `plan_sources`. It is part of each key, so that a fixed fault leaves no faulty plan in use."""
    digest = xxhash.xxh64()
    for path, text in sorted(plan_sources(package).items()):
        digest.update(path.encode() + b"\0" + text)
    return digest.hexdigest()


_OWN_SOURCES = sources_digest(Path(__file__).parents[1])  # now, since the files may be edited while we run
_ONNXSCRIPT = version("onnxscript")


def library_versions() -> dict[str, str]:
    """The versions of the code that a plan depends on, whichever backend builds it."""
    return {
        "monai-trt": VERSION,
        _SOURCES: _OWN_SOURCES,
        "monai": monai.__version__,
        "torch": str(torch.__version__),
        "onnxscript": _ONNXSCRIPT,
    }


def differences(built: dict[str, str], here: dict[str, str]) -> list[str]:
    """One sentence for each version that differs between two environments, or that only one of them records."""
    names = [name for name in built | here if built.get(name) != here.get(name)]
    lines = {
        name: f"{name} is {here.get(name, 'not in use')} here, and was {built.get(name, 'not recorded')}"
        for name in names
    }
    if lines.pop(_SOURCES, None) and "monai-trt" not in lines:  # which a new version implies
        lines[_SOURCES] = "monai-trt's own code has changed since"
    return list(lines.values())


def settings_of(options: Options) -> dict[str, object]:
    """The options that are part of a plan's key."""
    return {name: getattr(options, name) for name in _OPTIONS} | {"opset": options.export_args.get("opset_version")}


def plan_key(prefix: str, manifest: Manifest) -> str:
    """Plans of one spec differ in the shapes and floats that they admit, the code that they traced, and repairs."""
    return _key(prefix, manifest, manifest.precision, manifest.fp32_layers)


def graph_key(prefix: str, manifest: Manifest, architecture: str) -> str:
    """Like `plan_key`, with the digest of the weights that are built into the graph in place of the precision."""
    return _key(prefix, manifest, architecture)


def _key(prefix: str, manifest: Manifest, *traits: object) -> str:
    details = json.dumps([vars(manifest.conditions), manifest.sources, *traits], sort_keys=True)
    return prefix + xxhash.xxh32_hexdigest(details.encode())
