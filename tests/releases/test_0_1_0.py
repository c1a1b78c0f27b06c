"""Files that release 0.1.0 wrote, on a CPU with torch 2.13. They open in every later version: never write them again.

hooked.pt   torch.save of a hooked network, its status, an input and its result
plans/      the plan of that network
generated/  monai-trt generate --size 32 32 32 --steps 2 --samples 2
"""

import pickle
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from monai_trt import Status, trt_compile, uncompile
from monai_trt.cli import main
from monai_trt.maisi import Sampler, generate
from tests.helpers import assert_same, record
from tests.maisi import tiny

STORED = Path(__file__).with_name("0.1.0")
SETTINGS = {"size": (32, 32, 32), "steps": 2}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_pickled_model_keeps_its_hook_and_options(stored):
    model, x = stored["model"], stored["input"]
    with torch.no_grad():
        assert_same(model(x), stored["result"], 1e-5)
        assert_same(model(x[[0, 1, 0]]), {"logits": stored["result"]["logits"][[0, 1, 0]]}, 1e-5)
    assert (record(model).builds, record(model).engine_calls, record(model).precision) == (1, 2, "fp32")


def test_a_pickled_status_has_every_field(stored):
    (old,) = stored["status"]
    assert type(old) is Status and len(old.plans) == 1 and 0 < old.error < 1e-6
    assert old == Status("", "engine", "onnxruntime", "fp32", 1, 0, 1, 0, None, old.error, old.plans)


def test_pickles_find_maisis_networks():
    assert pickle.loads(b"cmonai_trt.maisi.networks\nNetworks\n.") is type(Sampler(eager=True).networks)


def test_a_plan_can_be_inspected(capsys):
    assert main(["inspect", str(next((STORED / "plans").glob("*.plan")))]) == 0
    shown = capsys.readouterr().out
    for fact in ("input: float32 [n0, 1, 8, 8]", "max [4, 1, 8, 8]", "1.1e-07", "monai-trt 0.1.0"):
        assert fact in shown


def test_its_plan_is_passed_over_and_kept_and_a_new_one_beside_it_loads(stored, tmp_path):
    folder = shutil.copytree(STORED / "plans", tmp_path / "plans")
    options = {"precision": "fp32", "dynamic_batchsize": [1, 2, 4], "output_names": ["logits"]}
    for builds, loads in [(1, 0), (0, 1)]:
        model = trt_compile(uncompile(stored["model"]), folder / "net.pt", options)
        with torch.no_grad():
            assert_same(model(stored["input"]), stored["result"], 1e-5)
        assert (record(model).builds, record(model).loads, record(model).engine_calls) == (builds, loads, 1)
        assert Path(record(model).plans[0]).name not in contents(STORED / "plans")
    assert all((folder / name).read_bytes() == data for name, data in contents(STORED / "plans").items())


def test_finished_volumes_are_kept(on_cpu, tmp_path):
    folder = shutil.copytree(STORED / "generated", tmp_path / "generated")
    report = generate(Sampler(**SETTINGS), folder, samples=2)
    assert [sample["skipped"] for sample in report["samples"]] == [True, True]
    assert tiny.contents(folder) == tiny.contents(STORED / "generated") and tiny.listed(folder) == ([0, 1], [])


def test_a_damaged_volume_is_made_again_as_it_was(on_cpu, tmp_path):
    folder = shutil.copytree(STORED / "generated", tmp_path / "generated")
    tiny.spoil(folder / "image_1.nii.gz")
    assert tiny.made(generate(Sampler(**SETTINGS), folder, samples=2)) == [1]
    for name in ("label_1.nii.gz", "image_1.nii.gz"):
        volume, expected = (nib.load(place / name) for place in (folder, STORED / "generated"))
        np.testing.assert_allclose(volume.get_fdata(), expected.get_fdata(), atol=0.1)
        np.testing.assert_allclose(volume.affine, expected.affine)
    assert expected.get_fdata().std() > 100
