import gzip
import io
from fractions import Fraction

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import DataLoader
from monai.transforms import Compose, LoadImage, Orientation

from monai_trt.maisi import MaisiError, Sampler
from tests.maisi.tiny import checkpoints, save_checkpoints

UNET, CONTROLNET, AUTOENCODER = "diff_unet_3d_rflow-ct.pt", "controlnet_3d_rflow-ct.pt", "autoencoder_v1.pt"
MASK_UNET, MASK_AUTOENCODER = "mask_generation_diffusion_unet.pt", "mask_generation_autoencoder.pt"


def saved(content, **options):
    torch.save(content, stream := io.BytesIO(), **options)
    return stream.getvalue()


def safetensors():
    header = b'{"weight":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'
    return len(header).to_bytes(8, "little") + header + bytes(4)


@pytest.fixture
def files(tiny):
    return checkpoints(tiny)


@pytest.fixture
def load(tiny, tmp_path):
    def load(files, under=".", **settings):
        save_checkpoints(tmp_path / under, files)
        return Sampler(model=tiny, weights=tmp_path, eager=True, **settings).networks.cpu()

    return load


@pytest.mark.parametrize(("under", "wrapped"), [(".", False), ("models", True)])
def test_every_weight_comes_from_the_files(files, load, under, wrapped):
    stored = files | {AUTOENCODER: {"unet_state_dict": files[AUTOENCODER]}} if wrapped else files
    networks = load(stored, under, anatomy_size={"liver": 0.5})
    assert (networks.scale_factor, networks.mask_scale_factor) == (1.25, 0.5)
    torch.testing.assert_close(networks.mask_unet.state_dict(), files[MASK_UNET]["unet_state_dict"])
    torch.testing.assert_close(networks.mask_autoencoder.state_dict(), files[MASK_AUTOENCODER])
    torch.testing.assert_close(networks.diffusion_unet.state_dict(), files[UNET]["unet_state_dict"])
    torch.testing.assert_close(networks.controlnet.state_dict(), files[CONTROLNET]["controlnet_state_dict"])
    torch.testing.assert_close(networks.autoencoder.state_dict(), files[AUTOENCODER])


def test_only_the_networks_that_run_need_a_file(files, load):
    networks = load({name: files[name] for name in (UNET, AUTOENCODER)}, image_only=True)
    assert [name for name, _ in networks.named_children()] == ["diffusion_unet", "autoencoder"]


def test_a_scale_factor_that_training_left_as_a_metatensor_is_read(files, load, tmp_path):
    nib.Nifti1Image(np.arange(8.0).reshape(2, 2, 2), np.eye(4)).to_filename(tmp_path / "z.nii")
    latent = Compose([LoadImage(ensure_channel_first=True), Orientation("RAS", labels=None)])(tmp_path / "z.nii")
    for z in (latent, next(iter(DataLoader([latent])))):
        files[UNET]["scale_factor"] = 1 / z.std()
        assert load(files).scale_factor == pytest.approx(6**-0.5)


def test_the_controlnet_inherits_from_the_unet_and_says_so(files, load, caplog):
    state = files[CONTROLNET]["controlnet_state_dict"]
    state["stray"] = state.pop("conv_in.conv.weight")
    networks = load(files)
    assert torch.equal(networks.controlnet.conv_in.conv.weight, networks.diffusion_unet.conv_in.conv.weight)
    assert "come from the UNet: 1, such as conv_in.conv.weight" in caplog.text
    assert "does not use: 1, such as stray" in caplog.text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: f.pop(CONTROLNET), f"no checkpoint {CONTROLNET}"),
        (lambda f: f.update({UNET: b""}), "is empty. Delete it"),
        (lambda f: f.update({UNET: b"PK\3\4"}), "is truncated"),
        (lambda f: f.update({UNET: saved(f[UNET])[:-100]}), "is truncated: .*Delete it"),
        (lambda f: f.update({UNET: saved(f[UNET], _use_new_zipfile_serialization=False)[:-100]}), "is truncated"),
        (
            lambda f: f.update({UNET: saved(f[UNET], _use_new_zipfile_serialization=False)[:300]}),
            "truncated|damaged",
        ),
        (lambda f: f.update({UNET: gzip.compress(saved(f[UNET]))}), "not a file that torch.save wrote.*unpack"),
        (lambda f: f.update({UNET: b"\n<!DOCTYPE html><title>Sign in</title>"}), "is a web page"),
        (lambda f: f.update({UNET: safetensors()}), "safetensors format.*make one"),
        (lambda f: f.update({UNET[:-2] + "safetensors": f.pop(UNET) and safetensors()}), "safetensors format"),
        (lambda f: f.update({UNET: b"version https://git-lfs"}), "Git LFS pointer"),
        (lambda f: f.update({UNET: [1]}), "not a dict"),
        (lambda f: f[UNET].update(loss=Fraction(1, 2)), "not safe to load"),
        (lambda f: f[UNET].pop("scale_factor"), "no entry 'scale_factor'"),
        (lambda f: f[UNET].update(scale_factor=0.0), "not a positive number"),
        (lambda f: f[UNET]["unet_state_dict"].pop("conv_in.conv.bias"), "has no conv_in.conv.bias"),
        (lambda f: f[CONTROLNET]["controlnet_state_dict"].clear(), f"{CONTROLNET} does not fit"),
        (lambda f: f[AUTOENCODER].update({"post_quant_conv.conv.bias": torch.ones(5)}), r"\(5,\), not \(4,\)"),
    ],
)
def test_a_bad_checkpoint_is_refused_with_the_cause(files, load, damage, message):
    damage(files)
    with pytest.raises(MaisiError, match=message):
        load(files)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "_orig_mod.module."])
def test_weights_saved_from_distributed_or_compiled_training_load(files, load, prefix):
    state = files[CONTROLNET]["controlnet_state_dict"]
    files[CONTROLNET]["controlnet_state_dict"] = {prefix + key: weight for key, weight in state.items()}
    torch.testing.assert_close(load(files).controlnet.state_dict(), state)
