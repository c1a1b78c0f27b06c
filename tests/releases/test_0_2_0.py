"""Files that release 0.2.0 wrote, on a CPU with torch 2.13. They open in every later version: never write them again.

hooked.pt   torch.save of a hooked network, its status, an input and its result
plans/      the plan of that network
generated/  monai-trt generate --size 32 32 32 --steps 2 --seamless --augment --dtype int16
predicted/  monai-trt predict segmentation.json --input generated/image_0.nii.gz
balls/      monai-trt predict . --input scans --output out --eager, which mirrored the NRRD
"""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_trt import predict
from monai_trt.cli import main
from monai_trt.maisi import Sampler, generate
from tests.ball import voxels, write_nifti
from tests.helpers import assert_same, record
from tests.prediction.samples import assert_labels_ball, segment

STORED = Path(__file__).with_name("0.2.0")
SETTINGS = {"size": (32, 32, 32), "steps": 2, "seamless": True, "augment": True, "dtype": "int16"}


def test_a_pickled_model_keeps_its_hook_options_and_status(stored):
    with torch.no_grad():
        assert_same((model := stored["model"])(stored["input"]), stored["result"], 1e-5)
    assert (record(model).engine_calls, record(model).precision) == (1, "fp32")
    assert [(old.builds, old.refits) for old in stored["status"]] == [(1, 0)]


def test_a_plan_can_be_inspected(capsys):
    assert main(["inspect", str(next((STORED / "plans").glob("*.plan")))]) == 0
    shown = capsys.readouterr().out
    for fact in ("input: float32 [n0, 1, 8, 8]", "max [4, 1, 8, 8]", "monai-trt 0.2.0"):
        assert fact in shown


def test_a_data_set_keeps_its_volume_and_grows(on_cpu, folder):
    report = generate(Sampler(**SETTINGS), folder / "generated", samples=2)
    assert [sample["skipped"] for sample in report["samples"]] == [True, False]
    pairs = json.loads((folder / "generated/datalist.json").read_text())["training"]
    assert [pair["image"] for pair in pairs] == ["image_0.nii.gz", "image_1.nii.gz"]


def test_a_seed_gives_the_same_mask_and_seamless_image(on_cpu):
    volume = Sampler(**SETTINGS).sample(0)
    image, label = (nib.load(STORED / "generated" / f"{kind}_0.nii.gz").get_fdata() for kind in ("image", "label"))
    assert image.std() > 100
    np.testing.assert_allclose(volume.image, image, atol=1)
    np.testing.assert_array_equal(volume.label, label)


def test_finished_segmentations_are_kept(on_cpu, folder):
    report = predict(folder / "segmentation.json", [folder / "generated/image_0.nii.gz"], folder / "predicted")
    assert [scan["state"] for scan in report["scans"]] == ["skipped"]


def test_a_rerun_keeps_the_right_result_and_makes_the_wrong_one_again(on_cpu, folder, monkeypatch):
    monkeypatch.chdir(folder / "balls")
    right, written = Path("out/right_trans.nii.gz"), Path("out/right_trans.nii.gz").stat().st_mtime_ns
    with pytest.raises(AssertionError):
        assert_labels_ball("out/mirrored_trans.nii.gz")
    for states in (["done", "skipped"], ["skipped", "skipped"]):
        assert [scan["state"] for scan in segment("scans")] == states
    assert_labels_ball("out/mirrored_trans.nii.gz"), assert_labels_ball(right)
    assert right.stat().st_mtime_ns == written


def test_its_result_is_not_replaced_by_another_patients(on_cpu, folder, monkeypatch):
    monkeypatch.chdir(folder / "balls")
    assert "--overwrite" in segment(write_nifti("other/right.nii.gz", voxels()[::-1]))[0]["error"]
    assert_labels_ball("out/right_trans.nii.gz")
