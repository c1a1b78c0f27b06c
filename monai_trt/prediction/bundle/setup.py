"""A bundle's parts, made from its inference config as MONAI makes them."""

import json
import logging
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from monai.bundle import ReferenceResolver
from monai.data import list_data_collate
from monai.engines import SupervisedEvaluator
from monai.inferers import SimpleInferer

from monai_trt.api import status, trt_compile, uncompile
from monai_trt.bundle.config_files import checked_config_reading
from monai_trt.bundle.failures import explain
from monai_trt.bundle.ids import literal_text, origin
from monai_trt.bundle.workflow import TrtWorkflow
from monai_trt.options import user_cache
from monai_trt.prediction.bundle.parts import Parts, composed, unsupported_bundle
from monai_trt.prediction.bundle.provenance import RandomValues, files_read, unloaded_weights
from monai_trt.process.patches import patched
from monai_trt.runs.distributed import own_device
from monai_trt.runs.errors import JobError
from monai_trt.runs.ledger import file_digest
from monai_trt.runs.notes import warn

_CONFIGS = [f"{folder}inference{suffix}" for folder in ("configs/", "") for suffix in (".json", ".yaml", ".yml")]
_PLAIN_DATASETS = ("Dataset", "CacheDataset", "PersistentDataset", "SmartCacheDataset", "LMDBDataset")
_SETUP_HANDLERS = ("CheckpointLoader", "TrtHandler", "StatsHandler", "LogfileHandler", "GarbageCollector")
_ALWAYS_READ = ("trt_args", "bundle_root", "imports", "dataset", "dataloader")
_POSTPROCESSING = "detached_postprocessing"


def has_config(folder: Path) -> bool:
    """Whether the folder holds an inference config, and so is a bundle's."""
    return any((folder / name).is_file() for name in _CONFIGS)


def find_config(bundle: Path) -> Path:
    """The inference config of a bundle's folder, or the file itself. Raises a `JobError` if there is none."""
    if bundle.is_file():
        return bundle
    if not bundle.is_dir():
        raise JobError(f"there is no model at {bundle}. Name a bundle's folder or config, or an nnU-Net model folder")
    if found := next((bundle / name for name in _CONFIGS if (bundle / name).is_file()), None):
        return found
    raise unsupported_bundle(
        f"{bundle} has no configs/inference.json or .yaml. If its config has another name, give that file"
    )


def bundle_root(config: Path) -> Path:
    """The folder of the bundle that the config belongs to."""
    return config.parent.parent if config.parent.name == "configs" else config.parent


_MOST_BUILDS = 4


class Scripts:
    """A context in which `import scripts` finds this bundle's package, since every bundle gives it that name."""

    def __init__(self, root: Path) -> None:
        self._root, self._depth = root, 0
        self._aside: dict[str, Any] = {}  # ours while we are not entered, and the others' while we are

    def __enter__(self) -> None:
        if not self._depth:
            self._path, sys.path = sys.path, [str(self._root), *sys.path]
            self._swap()
        self._depth += 1

    def __exit__(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._swap()
            sys.path = self._path

    def _swap(self) -> None:
        loaded = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "scripts"}
        sys.modules.update(self._aside)
        self._aside = loaded


def load_parts(config: Path, output: Path, overrides: dict[str, Any], eager: bool) -> Parts:
    """Runs the bundle up to its first scan. `output` takes the place of its `output_dir`."""
    try:
        # MONAI would note each optional file that a bundle lacks.
        with checked_config_reading(), patched(logging.getLogger("monai.bundle.workflows"), "disabled", True):
            return _Setup(config, output, overrides).parts(eager)
    except JobError:
        raise
    except Exception as error:
        if os.environ.get("MONAI_TRT_TRACEBACK"):
            traceback.print_exc()
        raise JobError(explain(error)) from error


class _Ready(BaseException):
    """Not an Exception, which MONAI would wrap."""


class _Setup(TrtWorkflow):
    """Runs the bundle up to its first scan, since weights may be loaded by any step before that, or by a handler."""

    def __init__(self, config: Path, output: Path, overrides: dict[str, Any]) -> None:
        super().__init__(**{"config_file": str(config), "logging_file": False, **overrides})
        self._folder, self._overrides = bundle_root(config), overrides
        self.parser.resolve_macro_and_relative_ids()
        settings = {name: item for name, item in self.parser.get().items() if name not in ("_meta_", "bundle_root")}
        self._settings = json.dumps(settings, default=repr, skipkeys=True)
        self._without_torch_compile()
        self.parser["output_dir"] = literal_text(str(output))
        if "bundle_root" not in overrides:
            self.parser["bundle_root"] = literal_text(str(self._folder))
        if "LOCAL_RANK" in os.environ and "device" not in overrides and (device := own_device()).type == "cuda":
            torch.cuda.set_device(device)
            self.parser["device"] = f"$torch.device('{device}')"

    def parts(self, eager: bool) -> Parts:
        name = origin(self.parser, "evaluator")
        if not isinstance(config := self.parser.get(name), dict):
            raise unsupported_bundle("this one has no evaluator")
        if not self._has(f"{name}::postprocessing"):
            raise unsupported_bundle("its evaluator has no postprocessing")
        loader = origin(self.parser, f"{name}::val_data_loader")
        dataset = origin(self.parser, f"{loader}::dataset")
        preprocessing, collate = self._preprocessing(dataset), f"{loader}::collate_fn"
        if loader.startswith(f"{name}::"):  # written in place, where it would be lost
            self.parser["detached_loader"] = config["val_data_loader"]
            moved = (item.replace(loader, "detached_loader", 1) for item in (dataset, preprocessing, collate))
            dataset, preprocessing, collate = moved
        self.parser[_POSTPROCESSING] = config["postprocessing"]
        config.update(val_data_loader="$torch.utils.data.DataLoader([])", postprocessing=None)

        files: set[Path] = set()
        with files_read(files):
            with RandomValues() as random:
                later_steps = self._run_to_first_scan()
            pre, post = composed(self._value(preprocessing)), composed(self._value(_POSTPROCESSING))
        evaluator = self._value(name)
        if not isinstance(evaluator, SupervisedEvaluator):
            raise unsupported_bundle(f"its evaluator, a {type(evaluator).__name__}, is not a SupervisedEvaluator")
        fault = unloaded_weights(evaluator.network, random)
        if eager:
            uncompile(evaluator.network)
        elif not status(evaluator.network):
            self._hook_network(origin(self.parser, f"{name}::network"), evaluator)
        handlers = [type(handler).__name__ for handler in self._value(f"{name}::val_handlers") or ()]
        if "PostProcessing" in handlers:
            raise unsupported_bundle("this one has a part of its postprocessing in a handler")
        handlers = [handler for handler in handlers if handler not in _SETUP_HANDLERS]
        if handlers or later_steps:
            warn(
                f"Only `monai-trt run` runs these after a scan, or after the last: {', '.join(handlers + later_steps)}"
            )
        self._warn_of_unread_overrides()
        scripts = sorted([*self._folder.glob("*.py"), *self._folder.glob("scripts/**/*.py")])
        return Parts(
            pre,
            evaluator,
            post,
            settings=" ".join([self._settings, *map(file_digest, scripts)]),
            collate=self._value(collate) or list_data_collate,
            files=frozenset(filter(os.path.isfile, files | self._named_files())),
            has_handlers=bool(handlers),
            data_keys=self._data_keys(dataset),
            label_names=_label_names(self.parser.get("_meta_::network_data_format::outputs")),
            fault=fault,
        )

    def _named_files(self) -> set[Path]:
        """What a library in C++ opens, such as a TorchScript file, is known only by its name in the config."""
        values = (value for name, value in self.parser.ref_resolver.resolved_content.items() if "_meta_" not in name)
        paths = (os.fspath(value) for value in values if isinstance(value, str | os.PathLike))
        return {Path(os.path.abspath(path)) for path in paths if "." in path and not path.endswith((".plan", ".log"))}

    def _warn_of_unread_overrides(self) -> None:
        made = {name.partition("::")[0] for name in self.parser.ref_resolver.resolved_content}
        text = str(self.parser.get())
        for name in self._overrides:
            first = ReferenceResolver.split_id(name)[0]
            if first in self.parser and first not in (*made, *_ALWAYS_READ) and f"@{first}" not in text:
                warn(f"--{name} changes nothing, since no item of the config reads {first}")

    def _has(self, name: str) -> bool:
        return bool(self.parser.get(origin(self.parser, name)))

    def _preprocessing(self, dataset: str) -> str:
        kind = str(self.parser.get(f"{dataset}::_target_", "Dataset")).rpartition(".")[2]
        if kind not in _PLAIN_DATASETS:
            raise unsupported_bundle(f"its dataset, a {kind}, does more than transform each scan")
        if found := next((name for name in (f"{dataset}::transform", "preprocessing") if self._has(name)), None):
            return found
        raise unsupported_bundle("this one has no preprocessing")

    def _run_to_first_scan(self) -> list[str]:
        """Returns the steps that would follow the evaluator's run."""
        call = "@evaluator.run("
        if self.run_id not in self.parser:  # older bundles give that item other names
            self.run_id = next((name for name, item in self.parser.get().items() if call in str(item)), self.run_id)
        steps = self.parser.get(self.run_id, [])
        steps = steps if isinstance(steps, list) else [steps]
        try:
            self.initialize()
            self._run_expr(self.run_id)
        except _Ready:
            last = next((index for index, step in enumerate(steps) if call in str(step)), len(steps))
            return list(map(str, steps[last + 1 :]))
        raise unsupported_bundle(f"its item {self.run_id!r} never runs the evaluator")

    def _made(self, name: str, value: Any) -> None:
        def start(*_: Any, **__: Any) -> None:
            value.fire_event(Events.STARTED)
            value.fire_event(Events.EPOCH_STARTED)
            raise _Ready

        if name == "evaluator" and value is not None:
            value.run = start

    def _hook_network(self, name: str, evaluator: SupervisedEvaluator) -> None:
        """With `fallback`, since most of the time is saved outside the network."""
        network, options = evaluator.network, {"fallback": True, **self._options(name, "")}
        base_path = Path(self._base_path(name)).absolute()
        if not os.access(next(filter(Path.exists, base_path.parents)), os.W_OK):
            base_path = Path(user_cache(), self._folder.name)

        if type(evaluator.inferer) is SimpleInferer:  # if no range serves its scans, each would need a build
            options = {"max_builds": _MOST_BUILDS, **options}
        evaluator.network = trt_compile(network, base_path, options)

    def _data_keys(self, dataset: str) -> frozenset[str]:
        with suppress(Exception):  # its list of scans is usually on its authors' machine
            return frozenset(map(str, self._value(f"{dataset}::data")[0].keys()))
        return frozenset()


def _label_names(outputs: Any) -> dict[int, str]:
    with suppress(AttributeError, KeyError, StopIteration):  # metadata is optional, and often loosely written
        names = (outputs.get("pred") or next(iter(outputs.values())))["channel_def"]
        return {int(key): str(name) for key, name in names.items() if str(key).isdecimal()}
    return {}
