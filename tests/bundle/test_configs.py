"""The bundle in configs/, as shipped."""

from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai.bundle import verify_net_in_out

CONFIGS = Path(__file__).parents[2] / "configs"


def voxels(file):
    return nib.load(file).get_fdata()


def test_maisi_with_its_overlay_gives_the_volume_of_generate(bundle):
    files = [str(CONFIGS / "inference.json"), str(CONFIGS / "inference_trt.json")]
    result = bundle.cli("run", "--config_file", files, "--num_inference_steps", 2)
    assert result.table == {
        "controlnet": ("engine", 1, 0, 2, 0),
        "diffusion_unet": ("engine", 1, 0, 2, 0),
        "autoencoder.decoder": ("engine", 1, 0, 1, 0),
    }
    assert bundle.cli("generate", "--output", "eager", "--eager", "--steps", 2).code == 0
    expected = voxels("eager/image_0.nii.gz")
    assert expected.std() > 10
    hounsfield = 20 if torch.cuda.is_available() else 0.1  # fp16 on a GPU
    np.testing.assert_allclose(voxels("output/image_0.nii.gz"), expected, atol=hounsfield)


def test_segmentation_gives_the_same_labels_without_its_handler(bundle):
    run = ("run", "--config_file", CONFIGS / "segmentation.json")
    assert bundle.cli(*run).table == {"network": ("engine", 1, 0, 2, 0)}
    assert bundle.cli(*run, "--handlers#0#_disabled_", True, "--output_dir", "eager").table == {}
    expected = voxels("eager/phantom_seg.nii.gz")
    assert len(np.unique(expected)) == 3
    assert (voxels("output/phantom_seg.nii.gz") == expected).mean() > 0.999

    # A file in the place of the phantom.
    for images in (["eager/phantom_seg.nii.gz"], "eager/phantom_seg.nii.gz"):
        assert bundle.cli(*run, "--images", images).table == {"network": ("engine", 0, 1, 2, 0)}
    assert voxels("output/phantom_seg_seg.nii.gz").shape == expected.shape


def test_the_metadata_describes_the_segmentation_network(caplog):
    files = {"meta_file": str(CONFIGS / "metadata.json"), "config_file": str(CONFIGS / "segmentation.json")}
    verify_net_in_out("network_def", device="cpu", **files)
    assert "data shape of network is verified with no error" in caplog.text
