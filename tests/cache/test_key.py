import importlib
import pickle
import shutil
import sys
import tomllib
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import monai_trt
from monai_trt import trt_compile
from monai_trt.cache import key
from monai_trt.guards.contents import digest_of
from monai_trt.options import Options
from tests.helpers import BACKEND, DEVICE, Net, check, rand, record

GAIN = 2


def _with_gain(config, gain):
    config.gain = gain
    return config


def seeded(function=None, **attributes):
    torch.manual_seed(0)
    model = Net(function)
    vars(model).update(attributes)
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda n: n,
        lambda n: [("a", {"b": n})],
        lambda n: {n},
        lambda n: np.arange(2000) == n,
        lambda n: torch.tensor([n], dtype=torch.bfloat16),
        lambda n: SimpleNamespace(inner=SimpleNamespace(gain=n)),
        lambda n: [torch.relu, torch.tanh][n],
        lambda n: [lambda x: x + 1, lambda x: x + 2][n],
        lambda n: [True, 1][n],
        lambda n: [torch.nn.functional.max_pool1d, torch.nn.functional.adaptive_max_pool1d][n],
        lambda n: _with_gain(type("Config", (dict,), {})(), n),
        lambda n: _with_gain(type("Config", (), {"__slots__": ("gain",)})(), n),
    ],
)
def test_attributes_are_in_the_key(make):
    first, again, other = (digest_of(seeded(setting=make(n))) for n in (0, 0, 1))
    assert first == again != other


def test_a_global_is_in_the_key(hook, monkeypatch):
    def forward(self, x):
        return self.linear(x) * GAIN

    for gain, builds in [(2, 1), (3, 1), (2, 0)]:
        monkeypatch.setitem(globals(), "GAIN", gain)
        check(model := hook(seeded(forward)), rand())
        assert record(model).builds == builds


def test_a_closure_is_in_the_key(hook):
    def scaled_by(settings):
        return seeded(lambda self, x: self.linear(x) * settings["gain"])

    for gain, builds in [(2, 1), (3, 1), (2, 0)]:
        check(model := hook(scaled_by({"gain": gain})), rand())
        assert record(model).builds == builds


def test_an_edited_source_file_is_in_the_key(hook, tmp_path, monkeypatch):
    def forward(self, x):
        import edited_helper

        return edited_helper.shift(self.linear(x))

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for shift, builds in [(1, 1), (2, 1), (2, 0)]:
        (tmp_path / "edited_helper.py").write_text(f"def shift(x):\n    return x + {shift}\n")
        sys.modules.pop("edited_helper", None)
        importlib.invalidate_caches()
        check(model := hook(seeded(forward)), rand())
        assert record(model).builds == builds


KEYED = {
    "precision": "tf32",
    "kernels": "none",
    "hoist": ["x"],
    "input_names": ["x"],
    "build_args": {"builder_optimization_level": 1},
    "input_profiles": [{"x": [[1, 4], [2, 4], [3, 4]]}],
    "dynamic_batchsize": [1, 2, 3],
    "dynamic": False,
    "verify": False,
    "tolerance": 0.01,
    "export_args": {"opset_version": 20},
}
UNKEYED = {
    "method": "torch_trt",
    "output_names": ["y"],
    "output_lists": [[]],
    "use_cuda_graph": True,
    "timestamp": 1,
    "fallback": True,
    "forward_override": print,
    "backend": BACKEND,
    "max_engines": 1,
    "max_builds": 1,
    "build": False,
}


def test_each_option_makes_a_new_plan_or_shares_one(hook):
    assert {field.name for field in fields(Options)} == {*KEYED, *UNKEYED, "is_part"}
    check(hook(seeded()), rand())
    for name, value in (KEYED | UNKEYED).items():
        (model := hook(seeded(), **{name: value}))(rand())
        assert (name, record(model).builds, record(model).engine_calls) == (name, name in KEYED, 1)


def test_a_part_has_a_plan_of_its_own(tmp_path):
    """It may not return a view, which a module that was hooked by name may."""
    models = [seeded(lambda self, x: self.linear(x if x.sum() > 0 else -x)).to(DEVICE) for _ in range(2)]
    check(trt_compile(models[0], tmp_path / "net", {"precision": "fp32"}, "linear"), rand())
    check(trt_compile(models[1], tmp_path / "net", {"precision": "fp32", "fallback": True}), rand())
    assert [record(model, "linear").builds for model in models] == [1, 1]


@pytest.fixture
def package(tmp_path):
    ignored = shutil.ignore_patterns("*.pt", "__pycache__")
    return shutil.copytree(Path(monai_trt.__file__).parent, tmp_path / "package", ignore=ignored)


def append(file, text="\n"):
    file.write_text(file.read_text() + text)


def test_an_edit_to_a_kernel_rebuilds_and_one_to_the_preview_does_not(hook, package, monkeypatch):
    check(hook(seeded()), rand())
    for file, builds in [("prediction/output/preview.py", 0), ("kernels/norm/affine.cu", 1)]:
        append(package / file)
        monkeypatch.setattr(key, "_OWN_SOURCES", key.sources_digest(package))
        check(model := hook(seeded()), rand())
        assert record(model).builds == builds


def test_the_key_has_every_source_from_the_hook_down_and_none_above():
    config = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    layers = " | ".join(config["tool"]["importlinter"]["contracts"][0]["layers"]).split(" | ")
    core = set(layers[layers.index("hook") :]) - {"shipping", "tally"}  # which make no plan
    package = Path(monai_trt.__file__).parent
    files = [file.relative_to(package) for file in package.rglob("*") if file.suffix in (".py", ".cu")]
    assert {"export", "graph", "kernels", "guards", "runtime"} <= core and not {"cli", "bench", "prediction"} & core
    assert set(key.plan_sources(package)) == {str(file) for file in files if file.parts[0].removesuffix(".py") in core}


@pytest.mark.parametrize(
    "line",
    [
        "from monai_trt.new.one import x",
        "import monai_trt.new",
        "    from monai_trt import errors, new",
        "from monai_trt import (\n    errors,\n    new,\n)",
    ],
)
def test_a_new_folder_is_in_the_key_once_a_stage_imports_it(package, line):
    before = key.sources_digest(package)
    (package / "new").mkdir()
    (package / "new/other.py").write_text("")
    assert key.sources_digest(package) == before
    append(package / "export/__init__.py", line)
    imported = key.sources_digest(package)
    append(package / "new/other.py")
    assert key.sources_digest(package) != imported


def test_a_constant_of_torch_has_one_digest_whatever_was_imported_first(monkeypatch):
    formats = torch.channels_last, torch.contiguous_format
    before = list(map(digest_of, formats))
    monkeypatch.delattr(sys.modules[pickle.whichmodule(formats[0], "torch.channels_last")], "torch")
    after = list(map(digest_of, formats))
    assert after == before and len(set(after)) == 2
