"""Whole scans beside nnU-Net's own predictor, on the CPU, where both compute in fp32."""

import json
import sys
import types

import nibabel as nib
import numpy as np
import pytest
import torch
from nnunetv2.preprocessing.normalization import default_normalization_schemes as schemes
from nnunetv2.preprocessing.preprocessors import default_preprocessor as preprocessors
from nnunetv2.preprocessing.resampling import default_resampling as resamplers
from nnunetv2.utilities.label_handling import label_handling

from monai_trt import status
from monai_trt.bench.nnunet.models import make_plans
from monai_trt.nnunet import ensemble, resampling, windows
from monai_trt.nnunet.ensemble import FoldEnsemble
from monai_trt.nnunet.predictor import Predictor
from monai_trt.process.side_by_side import side_by_side
from tests.helpers import DEVICE
from tests.nnunet.samples import AFFINE, CPU, REGIONS, assert_labels, model, read, run_nnunet, save_case, voxels

TURNED = np.array([[0, 0, -1.3, 0], [1.1, 0, 0, 0], [0, -0.9, 0, 0], [0, 0, 0, 1]])
TRANSPOSED = {"transpose_forward": [1, 2, 0], "transpose_backward": [2, 0, 1]}
RESIDUAL = make_plans((8, 12, 8), (4, 8))["configurations"]["model"]["architecture"]
RESIDUAL["network_class_name"] = RESIDUAL["network_class_name"].replace("PlainConv", "ResidualEncoder")
RESIDUAL["arch_kwargs"]["n_blocks_per_stage"] = RESIDUAL["arch_kwargs"].pop("n_conv_per_stage")
MASKED = {"normalization_schemes": ["ZScoreNormalization"] * 2, "use_mask_for_norm": [True, False]}

CASES = {
    "folds with mirroring": {"folds": (0, 1, 3), "mirroring": True},
    "some mirror axes": {"saved": {"inference_allowed_mirroring_axes": (0, 2)}, "mirroring": True, "step": 1},
    "no mirror axes": {"saved": {"inference_allowed_mirroring_axes": None}, "mirroring": True, "step": 0.3},
    "regions in two channels": {"channels": 2, "dataset": REGIONS, **MASKED},
    "thick slices, transposed": {"affine": np.diag([1.1, 0.9, 4, 1]), "plans": TRANSPOSED},
    "thick slices in torch": {"affine": np.diag([1.1, 4, 0.9, 1]), "torch_resampling": True},
    "2D": {"patch": (12, 8), "mirroring": True, "folds": (0, 1)},
    "one slice": {"patch": (8, 8), "shape": (40, 35, 1)},
    "smaller than a patch": {"patch": (20, 16, 24), "classes": 300},
    "no resampling": {"affine": np.diag([1.5, 1.5, 1.5, 1])},
    "a residual encoder": {"architecture": RESIDUAL},
    "nibabel's reorienting": {"affine": TURNED, "plans": {"image_reader_writer": "NibabelIOWithReorient"}},
    "ITK's reorienting": {"affine": TURNED, "plans": {"image_reader_writer": "SimpleITKIOWithReorient"}},
    "ITK's reader": {"affine": TURNED, "plans": {"image_reader_writer": "SimpleITKIO"}},
    "cubic logits": {"resampling_fn_probabilities_kwargs": {"order": 3}},
}


def compare(tmp_path, folder, image, affine=AFFINE, step=0.5, mirroring=False, previous=None, most=3e-4):
    file = save_case(tmp_path / "scans", image, affine)[0]
    if previous is not None:
        nib.save(nib.Nifti1Image(previous, affine), tmp_path / "case.nii.gz")
    folds = sorted(path.name[5:] for path in folder.glob("fold_*"))
    earlier = None if previous is None else tmp_path
    output = run_nnunet(folder, file.parent, tmp_path / "out", folds, step, mirroring, True, earlier)
    before, predictor = image.copy(), Predictor(folder, step=step, mirroring=mirroring, eager=True, device=CPU)
    ours = predictor.segment(image, nib.load(file).affine, previous=previous, with_probabilities=True)
    assert_labels(ours.labels.numpy(), read(output / "case.nii.gz"), most)
    assert np.abs(ours.probabilities - np.load(output / "case.npz")["probabilities"]).mean() < most / 30
    assert np.array_equal(image, before)
    return predictor, ours


@pytest.mark.parametrize("name", CASES)
def test_labels_and_probabilities_are_nnunets(name, tmp_path):
    case = dict(CASES[name])
    run = {key: case.pop(key) for key in ("affine", "step", "mirroring") if key in case}
    image = voxels(case.pop("shape", (21, 19, 17)), case.get("channels", 1))
    compare(tmp_path, model(tmp_path, **case), image, **run)


@pytest.mark.parametrize("torch_resampling", [False, True])
def test_a_cascade(tmp_path, torch_resampling):
    folder = model(tmp_path, previous_stage="3d_lowres", torch_resampling=torch_resampling, plans=TRANSPOSED)
    compare(tmp_path, folder, voxels(), previous=(voxels(seed=1)[0] // 150).clip(0, 4).astype(np.uint8))


def test_old_plans(tmp_path):
    folder = model(tmp_path, architecture=RESIDUAL)
    plans = json.loads((folder / "plans.json").read_text())
    del plans["configurations"]["model"]["architecture"], plans["label_manager"]
    plans["configurations"]["base"] = plans["configurations"]["model"] | {
        **{"UNet_class_name": "ResidualEncoderUNet", "UNet_base_num_features": 4, "unet_max_num_features": 8},
        **{"n_conv_per_stage_encoder": [2, 2], "n_conv_per_stage_decoder": [2], "num_pool_per_axis": [1, 1, 1]},
        **{"pool_op_kernel_sizes": [[1, 1, 1], [2, 2, 2]], "conv_kernel_sizes": [[3, 3, 3]] * 2},
    }
    plans["configurations"]["model"] = {"inherits_from": "base"}
    expected = Predictor(folder, eager=True, device=CPU).segment(voxels(), AFFINE).labels
    (folder / "plans.json").write_text(json.dumps(plans))
    with pytest.warns(UserWarning, match="old nnU-Net plans"):
        assert torch.equal(Predictor(folder, eager=True, device=CPU).segment(voxels(), AFFINE).labels, expected)


class Rooted(schemes.ZScoreNormalization):
    def run(self, image, seg=None):
        return np.sqrt(np.abs(image)) + seg


class Negated(preprocessors.DefaultPreprocessor):
    def run_case_npy(self, data, *args):
        return super().run_case_npy(-data, *args)


class Reversed(label_handling.LabelManager):
    def convert_probabilities_to_segmentation(self, probabilities):
        return super().convert_probabilities_to_segmentation(-probabilities)


def blocky(data, shape, *spacings, **_):
    return resamplers.resample_data_or_seg_to_shape(data, shape, *spacings, order=0)


@pytest.mark.parametrize(
    ("module", "step", "items"),
    [
        (schemes, Rooted, {"normalization_schemes": ["Rooted"]}),
        (preprocessors, Negated, {"preprocessor_name": "Negated"}),
        (label_handling, Reversed, {"plans": {"label_manager": "Reversed"}}),
        (resamplers, blocky, {"resampling_fn_data": "blocky", "resampling_fn_probabilities": "blocky"}),
    ],
)
def test_a_step_that_we_do_not_know_runs_as_it_is(tmp_path, monkeypatch, module, step, items):
    monkeypatch.setattr(module, step.__name__, step, raising=False)
    compare(tmp_path, model(tmp_path, **items), voxels())


@pytest.mark.parametrize(
    "parameters",
    [
        "plans_manager, configuration_manager, inputs, outputs",
        "architecture_class_name, arch_init_kwargs, arch_init_kwargs_req_import, inputs, outputs",
    ],
)
def test_a_custom_trainer_builds_its_own_network(tmp_path, monkeypatch, parameters):
    (tmp_path / "trainers").mkdir()
    (tmp_path / "trainers" / "mine.py").write_text(f"""
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

class Mine(nnUNetTrainer):
    @staticmethod
    def build_network_architecture({parameters}, enable_deep_supervision=True):
        return torch.nn.Conv3d(inputs, outputs, 1)
""")
    lazy = types.ModuleType("lazy")  # asking it for its file imports another module
    lazy.__getattr__ = lambda name: monkeypatch.setitem(sys.modules, f"lazy_{len(sys.modules)}", None)
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    monkeypatch.setenv("nnUNet_extTrainer", str(tmp_path / "trainers"))
    folder = model(tmp_path, spacing=[1.3, 0.9, 1.1], saved={"trainer_name": "Mine"})
    predictor, image = Predictor(folder, eager=True, device=CPU), np.abs(voxels()) % 400 + 1
    assert "mine" not in sys.modules
    expected = predictor.networks["fold_0"]((torch.tensor(image) - 60) / 110).argmax(0)
    assert_labels(predictor.segment(image, AFFINE).labels[2:-2, 2:-2].numpy(), expected[2:-2, 2:-2].numpy(), 5e-3)


def test_a_variant_imports_no_other_trainers(tmp_path):
    folder = model(tmp_path, saved={"trainer_name": "nnUNetTrainerBN"})
    assert "BatchNorm3d" in str(Predictor(folder, eager=True).networks)
    assert not any("primus" in name for name in sys.modules)


@pytest.mark.parametrize("patch", [(8, 12, 8), (8, 8)])
def test_little_memory_changes_only_the_rounding(tmp_path, monkeypatch, patch):
    """The folds share their sums, the sweep takes the long axis in thin slabs, and the mirrored copies are split."""
    monkeypatch.setattr(windows, "_MOST_SUMS", 0)
    monkeypatch.setattr(FoldEnsemble, "batch_limit", 2)
    for module in (windows, resampling):
        monkeypatch.setattr(module, "SLAB_VALUES", 1000)
    folder, image = model(tmp_path, (0, 1), patch=patch), voxels((50, 19, 3))
    predictor, _ = compare(tmp_path, folder, image, mirroring=True, step=0.8, most=5e-3)
    assert windows.Sweep(predictor.ensemble, torch.zeros(1, 3, 12, 35), 0.8).axis == 2


def test_windows_of_air_are_answered_once(tmp_path):
    image = np.full((1, 8, 12, 64), -1000, np.int16)
    image[..., :8] = voxels((8, 12, 8))
    predictor, _ = compare(tmp_path, model(tmp_path), image, np.diag([1.5, 1.5, 1.5, 1]))
    calls = []
    predictor.networks["fold_0"].register_forward_hook(lambda *_: calls.append(1))
    predictor.segment(image, np.diag([1.5, 1.5, 1.5, 1]))
    assert len(calls) == 3  # of 15


def test_any_layout_and_type_of_voxels(tmp_path):
    predictor, image = Predictor(model(tmp_path), mirroring=False, eager=True), np.abs(voxels())
    expected, frozen = predictor.segment(image, AFFINE).labels, image.copy()
    frozen.flags.writeable = False
    others = [image.astype(kind, order="C") for kind in (">i2", "u2", "u4", "f4", "f8")]
    for other in (*others, frozen, image[:, ::-1].copy()[:, ::-1], torch.tensor(image)):
        assert torch.equal(predictor.segment(other, AFFINE).labels, expected)
    assert np.array_equal(others[3], image)


@pytest.mark.parametrize("patch", [(8, 12, 8), (12, 8)][: 1 if DEVICE == CPU else 2])
def test_folds_share_one_export_and_their_engines_are_kept(tmp_path, patch, monkeypatch):
    folder, at_once = model(tmp_path, (0, 1, 2), patch=patch), []
    monkeypatch.setattr(ensemble, "side_by_side", lambda jobs: at_once.append(len(jobs)) or side_by_side(jobs))
    expected = Predictor(folder, eager=True, device=CPU).segment(voxels(), AFFINE).labels.numpy()
    for builds, refits in ([1, 1, 1], [0, 1, 1]), ([0, 0, 0], [0, 0, 0]):
        predictor = Predictor(folder)
        assert_labels(
            predictor.segment(voxels(), AFFINE).labels.cpu().numpy(), expected, 3e-4 if DEVICE == CPU else 2e-2
        )
        records = status(predictor.networks)
        assert [[record.builds for record in records], [record.refits for record in records]] == [builds, refits]
        assert all(record.engine_calls and not record.fallback_calls for record in records)
    assert len(list(folder.glob("engines/*.*.plan"))) == 3
    assert at_once.count(2) == 2  # the further folds, in the first window of each predictor that has engines
