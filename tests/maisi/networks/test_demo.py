import json
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_trt.maisi import Sampler, build_network
from monai_trt.maisi.labels.phantom import HOUNSFIELD, draw_phantom
from monai_trt.maisi.networks.demo import DEMO_WEIGHTS, load_demo_weights

NAMES = ("controlnet", "diffusion_unet", "autoencoder")


@pytest.fixture
def untrained():
    return SimpleNamespace(**{name: build_network("demo", name) for name in NAMES})


def flat(network):
    return torch.nn.utils.parameters_to_vector(network.parameters())


def test_the_shipped_weights_are_small_and_fill_every_network(untrained):
    assert DEMO_WEIGHTS.stat().st_size < 1_000_000
    assert load_demo_weights(untrained) > 0
    for name, network in vars(untrained).items():
        assert flat(network).isfinite().all()
        assert not torch.allclose(flat(network), flat(build_network("demo", name)), atol=1e-3), name


def test_a_network_that_is_absent_is_passed_over(untrained):
    untrained.controlnet = None
    assert load_demo_weights(untrained) > 0


def test_every_label_of_the_phantom_has_an_intensity():
    assert set(draw_phantom((64, 64, 64), (6, 6, 6)).voxels.flat) == set(HOUNSFIELD)


def test_the_training_script_writes_weights_that_load(untrained, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "scripts")
    script = import_module("train_demo")
    monkeypatch.setattr(script, "CHUNK", 2)
    script.main(["--output", str(tmp_path), "--seconds", "0.1", "--size", "16", "--chunks", "1", "--batch", "2"])

    assert load_demo_weights(untrained, tmp_path / "demo.pt") > 0
    assert all(flat(network).isfinite().all() for network in vars(untrained).values())
    report = json.loads((tmp_path / "training.json").read_text())
    assert all(report["losses"][stage] for stage in ("autoencoder", "flow", "decoder"))
    assert (tmp_path / "preview.png").exists()


def test_the_image_follows_its_mask(tmp_path):
    phantom = Sampler(eager=True).sample().label
    moved = np.roll(phantom, (3, -3), (0, 2))
    nib.Nifti1Image(moved, np.diag([6.0, 6.0, 6.0, 1.0])).to_filename(tmp_path / "moved.nii")
    image = Sampler(mask=tmp_path / "moved.nii", eager=True).sample().image

    def correlation(labels):
        body = (phantom > 0) & (moved > 0)
        return np.corrcoef(image[body], np.vectorize(HOUNSFIELD.get)(labels[body]))[0, 1]

    assert correlation(moved) > 0.9 and correlation(phantom) < 0.7
