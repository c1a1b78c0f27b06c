import json
import os
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image

from monai_trt.cli import main
from tests.maisi.tiny import checkpoints, save_checkpoints, torso, write_config, write_mask

SMALL = ("--model", "tiny.json", "--size", 24, 32, 16, "--steps", 3)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_config(tmp_path / "tiny.json")


def generate(output, *flags):
    return main(["generate", "--output", output, *map(str, flags)])


def volume(file):
    return nib.load(file).get_fdata()


def report(folder):
    return json.loads((folder / "report.json").read_text())


def save_weights(folder, last_bias):
    files = checkpoints("tiny.json")
    weights = files["autoencoder_v1.pt"]
    weights[[key for key in weights if key.startswith("decoder.")][-1]].fill_(last_bias)
    save_checkpoints(folder, files)


def test_two_processes_build_each_plan_once_and_give_the_volumes_of_one(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    local = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    flags = [*map(str, SMALL), "--output", "two", "--seed", "5", "--samples", "3"]
    subprocess.run([*torchrun, *local, "-m", "monai_trt", "generate", *flags], check=True, timeout=600)
    assert generate("one", *SMALL, "--seed", 6) == 0
    assert generate("eager", *SMALL, "--seed", 6, "--eager") == 0

    # A sample takes 3 steps and 1 tile, and each process warms up with a first call and a step, and a tile.
    for run, builds, calls in (("two", 1, [13, 13, 5]), ("one", 0, [5, 5, 2])):
        records = report(tmp_path / run)["networks"]
        assert [record["name"] for record in records] == ["controlnet", "diffusion_unet", "autoencoder.decoder"]
        assert [record["engine_calls"] for record in records] == calls
        assert {(record["fallback_calls"], record["builds"], record["loads"]) for record in records} == {(0, builds, 1)}
    content = report(tmp_path / "two")
    assert ([sample["seed"] for sample in content["samples"]], len(content["processes"])) == ([5, 6, 7], 2)
    assert list((tmp_path / "cache" / "monai-trt").rglob("*.plan"))

    image, expected = volume("two/image_6.nii.gz"), volume("eager/image_6.nii.gz")
    np.testing.assert_allclose(image, volume("one/image_6.nii.gz"), atol=0.01)
    assert (image - expected).std() < (3 if torch.cuda.is_available() else 0.01)  # HU
    assert (volume("two/image_5.nii.gz") - expected).std() > 50


def test_a_run_writes_its_files_and_says_that_weights_are_random(tmp_path, capsys):
    assert generate("out", *SMALL, "--spacing", 1, 2, 3, "--seed", 7, "--samples", 2, "--eager") == 0

    names = [name.format(seed) for seed in (7, 8) for name in ("image_{}.nii.gz", "label_{}.nii.gz", "preview_{}.png")]
    assert {file.name for file in (tmp_path / "out").iterdir()} == {
        *names,
        "report.json",
        "datalist.json",
        ".monai-trt",
    }
    image = nib.load("out/image_8.nii.gz")
    assert (image.shape, image.header.get_zooms()) == ((24, 32, 16), (1, 2, 3))

    content = report(tmp_path / "out")
    assert [sample["seed"] for sample in content["samples"]] == [7, 8]
    assert content["seconds"].keys() == {"load", "prepare", "denoise", "decode", "write", "total"}
    assert content["settings"].items() >= {"size": [24, 32, 16], "steps": 3, "tile": [12, 16, 8], "eager": True}.items()
    assert content["networks"] == []
    assert not (tmp_path / "cache").exists()

    assert content["random_weights"] is True
    assert "weights are random" in capsys.readouterr().err
    with Image.open("out/preview_7.png") as picture:
        assert "RANDOM WEIGHTS" in picture.info["Description"]


def test_the_demo_says_that_it_is_a_toy(tmp_path, capsys):
    assert generate("out", "--size", 24, 32, 16, "--steps", 1, "--eager") == 0
    assert report(tmp_path / "out").items() >= {"random_weights": False, "toy_weights": True}.items()
    assert "is a toy" in capsys.readouterr().err
    with Image.open("out/preview_0.png") as picture:
        assert "TOY" in picture.info["Description"]


def test_random_weights_can_be_asked_for(tmp_path):
    assert generate("out", "--size", 24, 32, 16, "--steps", 1, "--eager", "--random-weights") == 0
    assert report(tmp_path / "out").items() >= {"random_weights": True, "toy_weights": False}.items()


def test_a_masks_orientation_changes_neither_the_image_nor_its_place():
    voxels = np.random.default_rng(0).integers(0, 256, (16, 24, 8)).astype(np.float32)
    mask = nib.Nifti1Image(voxels, nib.affines.from_matvec(np.diag([1.0, 2.0, 3.0]), [5, -6, 7]))
    for orientation in ("RAS", "SLP"):
        mask.as_reoriented(nib.orientations.axcodes2ornt(orientation)).to_filename("mask.nii.gz")
        assert generate(orientation, "--model", "tiny.json", "--mask", "mask.nii.gz", "--eager") == 0

    np.testing.assert_allclose(volume("SLP/image_0.nii.gz"), volume("RAS/image_0.nii.gz"), atol=1)
    np.testing.assert_array_equal(volume("SLP/label_0.nii.gz"), voxels)
    for name in ("image", "label"):
        written = nib.load(f"SLP/{name}_0.nii.gz")
        np.testing.assert_allclose([written.get_sform(), written.get_qform()], [mask.affine] * 2)


def test_given_weights_are_used_and_not_called_random(tmp_path, capsys):
    save_weights(tmp_path, last_bias=10.0)
    assert generate("out", *SMALL, "--weights", ".", "--eager") == 0
    np.testing.assert_array_equal(volume("out/image_0.nii.gz"), np.where(volume("out/label_0.nii.gz"), 1000, -1000))
    content, log = report(tmp_path / "out"), capsys.readouterr().err
    assert content["random_weights"] is False
    assert "random" not in log
    assert content["samples"][0]["attempts"] == 3
    assert "failed the quality check (liver 1000 HU" in log


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_latin_1_names_reach_the_log_the_report_and_the_preview(tmp_path, capsys):
    name = os.fsdecode(b"caf\xe9")
    (folder := tmp_path / name).mkdir()
    model, mask = write_config(folder / f"{name}.json"), write_mask(folder / f"{name}.nii", torso() % 200)
    files = checkpoints(model)
    files["autoencoder_v1.pt"]["stray"] = torch.ones(1)
    for file in save_checkpoints(tmp_path / "weights", files).iterdir():
        file.rename(folder / file.name)
    flags = (f"{name}/out", "--model", model, "--mask", folder, "--weights", folder, "--retries", 0, "--eager")

    assert [generate(*flags), generate(*flags), generate(*flags, "--steps", 1)] == [0, 0, 1]
    assert generate(*flags, "--steps", 1, "--overwrite") == 0
    assert report(folder / "out")["samples"][0]["mask"] == str(mask)
    with Image.open(folder / "out" / "preview_0.png") as picture:
        assert r"MAISI caf\udce9," in picture.info["Description"]
    mask.write_bytes(b"")
    assert generate(*flags) == 1
    log = capsys.readouterr().err
    assert r"caf\udce9.nii as .nii or .nii.gz: it is empty" in log
    assert "Traceback" not in log


def test_a_volume_that_is_not_finite_is_not_written(tmp_path, capsys):
    save_weights(tmp_path, last_bias=torch.inf)
    assert generate("out", *SMALL, "--weights", ".", "--eager") == 1
    assert "not finite" in capsys.readouterr().err
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model huge", "choose from ddpm, demo, rflow"),
        ("--size 64 64 61", "Try --size 64 64 64"),
        ("--model rflow --size 32 32 32", "Try --size 32 64 32"),
        ("--size 9999 9999 9999", "at most"),
        ("--spacing 1 0 1", "--spacing must be"),
        ("--spacing 1 nan 1", "--spacing must be"),
        ("--steps 1001", "--steps must be"),
        ("--samples 0", "--samples must be"),
        ("--samples 1000000000", "--samples must be from 1 to 1000000,"),
        pytest.param(f"--size 0 {10**400} 64", "at most", id="a side beyond floats"),
        ("--retries 1000000000", "--retries must be"),
        ("--seed -1", "--seed must be"),
        ("--mask absent.nii", "no mask file at absent.nii"),
        ("--mask odd.nii", "the mask's size 9 x 9 x 9"),
        ("--mask cut.nii", "cannot read the mask cut.nii"),
        ("--mask odd.nii --size 24 24 24 --anatomy spleen", "has no spleen at this --size"),
        ("--mask empty", "no .nii or .nii.gz file"),
        ("--anatomy livr", "choose from liver"),
        ("--anatomy liver 1", "twice"),
        ("--image-only --mask odd.nii", "--image-only uses no mask"),
        ("--model rflow-mr --mask odd.nii", "has no ControlNet"),
        ("--model odd.nii", "cannot read odd.nii"),
        ("--anatomy-size liver=0.5", "demo has no mask networks"),
        ("--model rflow --anatomy-size liver=2", "from 0 to 1"),
        ("--model rflow --anatomy-size heart=1", "choose from gallbladder"),
        ("--model rflow --anatomy-size lung_tumor=1 bone_lesion=1", "one tumour"),
        ("--model rflow --anatomy-size liver=1 --mask odd.nii", "choose one"),
        ("--mask-steps 3", "only to masks generated"),
        ("--region head chest", "no body region input"),
        ("--model ddpm --region chest head", "the top and then the bottom"),
        ("--model ddpm --modality mri", "no modality input"),
        ("--modality pet", "choose from ct"),
        ("--modality mri_t1", "demo was not trained on --modality mri_t1, only on ct"),
        ("--model rflow --download --modality 3", "rflow was not trained on --modality ct_contrast"),
        ("--model rflow-mr --weights . --modality ct", "only on mri, mri_t1,"),
        ("--model rflow-mr-brain --random-weights --modality mri_dwi", "not trained on --modality mri_dwi"),
        ("--model tiny.json --download --modality mri", "only on ct"),
        ("--model rflow --size 32 64 32", "rflow has no weights. Add --download"),
        ("--model rflow-mr-brain --modality mri_swi_skull_stripped", "For timing only, add --random-weights"),
        ("--model rflow --download --random-weights", "--random-weights loads no weights"),
        ("--guidance nan", "--guidance must be"),
        ("--overlap 1", "--overlap must be"),
        ("--tile 0 8 8", "--tile must be"),
        ("--model rflow --max-memory 2", "Raise --max-memory"),
        ("--download", "demo has no published weights"),
        ("--weights absent", "leave out --weights"),
        ("--model tiny.json --weights absent", "--download fetches"),
        ("--weights odd.nii", "not a file. Try --weights ."),
        ("--output odd.nii", "cannot write in the folder odd.nii"),
        ("--cache odd.nii", "cannot write in the folder odd.nii"),
    ],
)
def test_bad_input_gives_one_line_before_anything_is_built(tmp_path, capsys, flags, message):
    mask = nib.Nifti1Image(np.ones((9, 9, 9), np.uint8), np.eye(4)).to_bytes()
    (tmp_path / "odd.nii").write_bytes(mask)
    (tmp_path / "cut.nii").write_bytes(mask[:-9])
    (tmp_path / "empty").mkdir()
    assert generate("out", *flags.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {file.name for file in tmp_path.rglob("*") if file.is_file()} == {"odd.nii", "cut.nii", "tiny.json"}


def test_ranges_and_wanted_labels_reach_the_sampler(tmp_path, capsys):
    flags = "--anatomy-size liver=0.3:0.7 colon=0.5 --mask-steps 2 --augment --eager"
    assert generate("out", *SMALL, *flags.split()) == 0
    sizes = report(tmp_path / "out")["samples"][0]["anatomy_size"]
    assert 0.3 < sizes["liver"] < 0.7 and sizes["colon"] == 0.5
    assert generate("out", *SMALL, "--mask", write_mask("m.nii", torso()), "--with", "liver", "spleen") == 1
    assert "has spleen. Leave that out of --with" in capsys.readouterr().err
