import json

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image

from monai_trt.cli import main
from monai_trt.maisi import build_network

SMALL = ("--size", 24, 32, 16, "--steps", 3)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def generate(output, *flags):
    return main(["generate", "--output", output, *map(str, flags)])


def volume(file):
    return nib.load(file).get_fdata()


def report(folder):
    return json.loads((folder / "report.json").read_text())


def save_weights(folder, last_bias):
    unet, controlnet, autoencoder = (build_network("demo", n) for n in ("diffusion_unet", "controlnet", "autoencoder"))
    autoencoder.decoder.blocks[-1].conv.conv.bias.data.fill_(last_bias)
    torch.save({"unet_state_dict": unet.state_dict(), "scale_factor": 1.0}, folder / "diff_unet_3d_rflow-ct.pt")
    torch.save({"controlnet_state_dict": controlnet.state_dict()}, folder / "controlnet_3d_rflow-ct.pt")
    torch.save(autoencoder.state_dict(), folder / "autoencoder_v1.pt")


def test_engines_agree_with_eager_and_are_built_once(tmp_path):
    assert generate("eager", *SMALL, "--seed", 6, "--eager") == 0
    assert generate("cold", *SMALL, "--seed", 5, "--samples", 2) == 0
    assert generate("warm", *SMALL, "--seed", 6) == 0

    expected = volume("eager/image_6.nii.gz")
    tolerance = 5e-2 if torch.cuda.is_available() else 1e-3
    for run, builds, loads in (("cold", 1, 0), ("warm", 0, 1)):
        assert np.linalg.norm(volume(f"{run}/image_6.nii.gz") - expected) < tolerance * np.linalg.norm(expected)
        records = report(tmp_path / run)["networks"]
        assert [record["name"] for record in records] == ["controlnet", "diffusion_unet", "autoencoder.decoder"]
        for record in records:
            assert record["engine_calls"] > 0
            assert (record["fallback_calls"], record["builds"], record["loads"]) == (0, builds, loads)
    assert np.linalg.norm(volume("cold/image_5.nii.gz") - expected) > 0.5 * np.linalg.norm(expected)
    assert list((tmp_path / "cache" / "monai-trt").rglob("*.plan"))


def test_a_run_writes_its_files_and_says_that_weights_are_random(tmp_path, capsys):
    assert generate("out", *SMALL, "--spacing", 1, 2, 3, "--seed", 7, "--samples", 2, "--eager") == 0

    names = [name.format(seed) for seed in (7, 8) for name in ("image_{}.nii.gz", "label_{}.nii.gz", "preview_{}.png")]
    assert {file.name for file in (tmp_path / "out").iterdir()} == {*names, "report.json"}
    image = nib.load("out/image_8.nii.gz")
    assert (image.shape, image.header.get_zooms()) == ((24, 32, 16), (1, 2, 3))

    content = report(tmp_path / "out")
    assert [sample["seed"] for sample in content["samples"]] == [7, 8]
    assert content["seconds"].keys() == {"load", "prepare", "denoise", "decode", "write", "total"}
    assert content["settings"].items() >= {"size": [24, 32, 16], "steps": 3, "tile": [6, 8, 4], "eager": True}.items()
    assert content["networks"] == []
    assert not (tmp_path / "cache").exists()

    assert content["random_weights"] is True
    assert "weights are random" in capsys.readouterr().err
    with Image.open("out/preview_7.png") as picture:
        assert "RANDOM WEIGHTS" in picture.info["Description"]


def test_a_masks_orientation_changes_neither_the_image_nor_its_place():
    voxels = np.random.default_rng(0).integers(0, 256, (16, 24, 8)).astype(np.float32)
    mask = nib.Nifti1Image(voxels, nib.affines.from_matvec(np.diag([1.0, 2.0, 3.0]), [5, -6, 7]))
    for orientation in ("RAS", "SLP"):
        mask.as_reoriented(nib.orientations.axcodes2ornt(orientation)).to_filename("mask.nii.gz")
        assert generate(orientation, "--mask", "mask.nii.gz", "--steps", 1, "--eager") == 0

    np.testing.assert_allclose(volume("SLP/image_0.nii.gz"), volume("RAS/image_0.nii.gz"), atol=1)
    np.testing.assert_array_equal(volume("SLP/label_0.nii.gz"), voxels)
    for name in ("image", "label"):
        written = nib.load(f"SLP/{name}_0.nii.gz")
        np.testing.assert_allclose([written.get_sform(), written.get_qform()], [mask.affine] * 2)


def test_given_weights_are_used_and_not_called_random(tmp_path, capsys):
    save_weights(tmp_path, last_bias=10.0)
    assert generate("out", *SMALL, "--weights", ".", "--eager") == 0
    assert volume("out/image_0.nii.gz").min() == 1000
    assert report(tmp_path / "out")["random_weights"] is False
    assert "random" not in capsys.readouterr().err


def test_a_volume_that_is_not_finite_is_not_written(tmp_path, capsys):
    save_weights(tmp_path, last_bias=torch.inf)
    assert generate("out", *SMALL, "--weights", ".", "--eager") == 1
    assert "not finite" in capsys.readouterr().err
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model huge", "choose from demo, rflow"),
        ("--size 64 64 61", "Try --size 64 64 64"),
        ("--model rflow --size 32 32 32", "Try --size 32 64 32"),
        ("--size 9999 9999 9999", "at most"),
        ("--spacing 1 0 1", "--spacing must be"),
        ("--spacing 1 nan 1", "--spacing must be"),
        ("--steps 1001", "--steps must be"),
        ("--samples 0", "--samples must be"),
        ("--seed -1", "--seed must be"),
        ("--mask absent.nii", "no mask file at absent.nii"),
        ("--mask odd.nii", "the mask's size 9 x 9 x 9"),
        ("--mask cut.nii", "cannot read the mask cut.nii"),
        ("--weights absent", "no checkpoint"),
        ("--output odd.nii", "cannot write in the folder odd.nii"),
        ("--cache odd.nii", "cannot write in the folder odd.nii"),
    ],
)
def test_bad_input_gives_one_line_before_anything_is_built(tmp_path, capsys, flags, message):
    mask = nib.Nifti1Image(np.ones((9, 9, 9), np.uint8), np.eye(4)).to_bytes()
    (tmp_path / "odd.nii").write_bytes(mask)
    (tmp_path / "cut.nii").write_bytes(mask[:-9])
    assert generate("out", *flags.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {file.name for file in tmp_path.rglob("*") if file.is_file()} == {"odd.nii", "cut.nii"}
