import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader, load_decathlon_datalist
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

from monai_trt.cli import main
from monai_trt.maisi import MaisiError, generate
from monai_trt.maisi.job.modality import stored_as


def listed(folder):
    lists = json.loads((folder / "datalist.json").read_text())
    return [tuple(pair.values()) for pair in lists["training"]], lists["test"]


def pairs(*seeds):
    return [(f"image_{seed}.nii.gz", f"label_{seed}.nii.gz") for seed in seeds]


def test_monai_learns_to_segment_the_demos_output(tmp_path):
    flags = "--size 32 32 32 --steps 4 --samples 4 --seamless --augment --dtype int16 --anatomy liver --eager"
    assert main(["generate", "--output", str(tmp_path / "out"), *flags.split()]) == 0
    files = load_decathlon_datalist((tmp_path / "out").rename(tmp_path / "moved") / "datalist.json")
    assert len(files) == 4 and nib.load(files[0]["image"]).get_data_dtype() == np.int16

    loading = transforms.LoadImaged(["image", "label"], ensure_channel_first=True)
    data = CacheDataset(files, [loading, transforms.ScaleIntensityRanged("image", -200, 300, 0, 1, clip=True)])
    network, loss = UNet(3, 1, 2, (8, 16), (2,)), DiceCELoss(to_onehot_y=True, softmax=True)
    optimiser, (batch,) = torch.optim.Adam(network.parameters(), 0.03), DataLoader(data[:3], batch_size=3)
    for _ in range(30):
        optimiser.zero_grad()
        loss(network(batch["image"].as_tensor()), batch["label"].as_tensor()).backward()
        optimiser.step()
    found, liver = network(data[3]["image"][None]).argmax(1), data[3]["label"]
    assert 2 * (found * liver).sum() / (found.sum() + liver.sum()) > 0.7


def test_it_lists_what_every_run_finished(sampler, tmp_path):
    generate(sampler(), out := tmp_path / "out", seed=8, samples=6)
    (out / "label_8.nii.gz").unlink()
    (out / "image_11.nii.gz").write_bytes((out / "image_11.nii.gz").read_bytes()[:-30])
    shutil.copy(out / "label_9.nii.gz", out / "label_12.nii.gz")
    (out / "preview_50.png").write_text("somebody else's")
    generate(sampler(steps=1), out, seed=2)
    assert listed(out) == (pairs(2, 9, 10, 13), [])
    generate(sampler(image_only=True), out, seed=9)
    assert listed(out) == (pairs(2, 10, 13), ["image_9.nii.gz"])
    assert not list(out.glob(".*"))


def test_it_names_the_labels_and_warns_if_runs_numbered_them_differently(sampler, tmp_path, caplog):
    def labels_after(seed, anatomy):
        generate(sampler(anatomy=anatomy), tmp_path / "out", seed=seed)
        return json.loads((tmp_path / "out/datalist.json").read_text()).get("labels")

    for seed in (0, 1):
        assert labels_after(seed, ["liver", 200]) == {"0": "background", "1": "liver", "2": "body"}
    assert "numbered differently" not in caplog.text
    for other in ([200, "liver"], None):
        caplog.clear()
        assert labels_after(2, other) is None and listed(tmp_path / "out")[0] == pairs(0, 1, 2)
        assert "numbered differently, as in label_1.nii.gz and label_2.nii.gz" in caplog.text


def test_a_list_of_the_users_stays_and_one_that_was_cut_off_does_not(sampler, tmp_path, caplog):
    generate(sampler(), out := tmp_path / "out")
    ours = (file := out / "datalist.json").read_text()
    for theirs in (json.dumps(json.loads(ours) | {"validation": []}), "[1]", ours.replace('"3D",', '"3D"'), "notes"):
        file.write_text(theirs), caplog.clear()
        generate(sampler(steps=len(theirs) % 7 + 1), out)
        assert file.read_text() == theirs and "is not updated" in caplog.text
    file.write_text(ours[:-9])
    generate(sampler(), out)
    assert file.read_text() == ours


def test_int16_is_the_rounded_image_and_never_wraps(sampler, tmp_path):
    for dtype in ("float32", np.int16):
        assert not generate(sampler(dtype=dtype), tmp_path / "out")["samples"][0]["skipped"]
    image = np.asarray(nib.load(tmp_path / "out/image_0.nii.gz").dataobj)
    assert image.dtype == np.int16 and image.std() > 20
    np.testing.assert_array_equal(image, sampler().sample().image.round())
    with pytest.raises(MaisiError, match="reaches 40000, which int16 cannot hold"):
        stored_as("int16", torch.tensor([0.0, 4e4]))
