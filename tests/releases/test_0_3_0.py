"""Files that release 0.3.0 wrote, on a CPU with torch 2.13. They open in every later version: never write them again.

hooked.pt   torch.save of a hooked network, its status, an input and its result
plans/      the plan of that network
generated/  monai-trt generate --size 32 32 32 --steps 2 --seamless --solver multistep --dtype int16
balls/      monai-trt predict . --input scans --output out --eager
"""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from monai_trt.cli import main
from monai_trt.maisi import Sampler, generate
from tests.ball import voxels, write_nifti
from tests.helpers import assert_same, record
from tests.prediction.samples import assert_labels_ball, segment

STORED = Path(__file__).with_name("0.3.0")
SETTINGS = {"size": (32, 32, 32), "steps": 2, "seamless": True, "solver": "multistep", "dtype": "int16"}


def test_a_pickled_model_keeps_its_hook_options_and_status(stored):
    with torch.no_grad():
        assert_same((model := stored["model"])(stored["input"]), stored["result"], 1e-5)
    assert (record(model).engine_calls, record(model).precision) == (1, "fp32")
    assert [(old.builds, old.engine_calls) for old in stored["status"]] == [(1, 1)]


def test_a_plan_can_be_inspected(capsys):
    assert main(["inspect", str(next((STORED / "plans").glob("*.plan")))]) == 0
    shown = capsys.readouterr().out
    assert "max [4, 1, 8, 8]" in shown and "monai-trt 0.3.0" in shown


def test_a_data_set_keeps_its_volume_and_grows_and_a_seed_gives_the_same_image(on_cpu, folder):
    report = generate(sampler := Sampler(**SETTINGS), folder / "generated", samples=2)
    assert [sample["skipped"] for sample in report["samples"]] == [True, False]
    pairs = json.loads((folder / "generated/datalist.json").read_text())["training"]
    assert [pair["image"] for pair in pairs] == ["image_0.nii.gz", "image_1.nii.gz"]
    image = nib.load(STORED / "generated/image_0.nii.gz").get_fdata()
    assert image.std() > 100
    np.testing.assert_allclose(sampler.sample(0).image, image, atol=1)


def test_finished_segmentations_are_kept_and_not_replaced_by_another_patients(on_cpu, folder, monkeypatch):
    monkeypatch.chdir(folder / "balls")
    assert [scan["state"] for scan in segment("scans")] == ["skipped", "skipped"]
    assert "--overwrite" in segment(write_nifti("other/right.nii.gz", voxels()[::-1]))[0]["error"]
    assert_labels_ball("out/mirrored_trans.nii.gz"), assert_labels_ball("out/right_trans.nii.gz")
