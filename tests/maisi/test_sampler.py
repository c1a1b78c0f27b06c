import itertools
import json

import numpy as np
import pytest
import torch

from monai_trt import status, uncompile
from monai_trt.maisi import MaisiError, Sampler, generate
from monai_trt.maisi import sampler as sampler_module
from monai_trt.maisi.diffusion.mask_generation import MaskGenerator
from monai_trt.maisi.job.anatomy_sizes import TABLE, complete_sizes
from monai_trt.maisi.labels.quality import find_outliers
from monai_trt.process.side_by_side import side_by_side
from tests.maisi.tiny import checkpoints, save_checkpoints, torso, write_config, write_mask


@pytest.fixture
def mask(tmp_path):
    return write_mask(tmp_path / "mask.nii", torso())


def distance(image, expected):
    return np.linalg.norm(image - expected) / np.linalg.norm(expected - expected.mean())


def test_all_five_networks_run_in_engines_and_agree_with_pytorch(tmp_path, monkeypatch):
    model = write_config(tmp_path / "ddpm.json", "ddpm")
    settings = {"model": model, "anatomy_size": {"liver": 0.5}, "mask_steps": 2, "tile": (8, 8, 4), "guidance": 2}
    settings |= {"region": ("chest", "pelvis"), "overlap": 0.5}
    scores, decode = [], MaskGenerator._decode

    def first_scores(generator, latent):
        """Rounding flips labels that tie, and the clean-up spreads that. So both runs go on from PyTorch's scores."""
        scores.append(decode(generator, latent))
        return scores[0]

    monkeypatch.setattr(MaskGenerator, "_decode", first_scores)
    expected, hooked = Sampler(**settings, eager=True).sample(), Sampler(**settings, cache=tmp_path)
    volume = hooked.sample()

    most = 1.5e-2 if torch.cuda.is_available() else 1e-4  # fp16 itself is 2e-3 from fp32 here
    theirs, ours = (each.float().cpu().numpy() for each in scores)
    assert distance(ours, theirs) < most and distance(volume.image, expected.image) < most
    assert len(np.unique(expected.label)) > 5 and np.array_equal(volume.label, expected.label)
    records = {record.name: (record.builds, record.engine_calls) for record in status(hooked.networks)}
    assert records == {
        "controlnet": (1, 2),
        "neutral_controlnet": (0, 2),
        "diffusion_unet": (1, 4),
        "autoencoder.decoder": (1, 3),
        "mask_unet": (1, 2),
        "mask_autoencoder.decoder": (1, 3),
    }


def test_a_volume_depends_on_its_seed_alone_and_has_air_outside_the_body(sampler, mask):
    used = sampler(mask=mask)
    other, volume = used.sample(1), used.sample(2)
    np.testing.assert_array_equal(volume.image, sampler(mask=mask).sample(2).image)
    np.testing.assert_array_equal(volume.label, torso(), strict=True)
    assert distance(other.image, volume.image) > 0.1
    assert (volume.image[torso() == 0] == -1000).all()
    assert (volume.image[torso() > 0] > -1000).mean() > 0.9


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("rflow", {"modality": "ct_contrast"}),
        ("rflow", {"guidance": 3}),
        ("rflow", {"spacing": (1, 2, 3.01)}),
        ("rflow", {"tile": (4, 8, 8)}),
        ("ddpm", {"region": ("head", "pelvis")}),
    ],
)
def test_a_setting_reaches_the_image(tmp_path, mask, kind, change):
    settings = {"model": write_config(tmp_path / "model.json", kind), "mask": mask, "eager": True}
    assert distance(Sampler(**settings, **change).sample().image, Sampler(**settings).sample().image) > 1e-6


def test_the_region_comes_from_the_mask(tmp_path, mask):
    settings = {"model": write_config(tmp_path / "model.json", "ddpm"), "mask": mask, "eager": True}
    given = Sampler(**settings, region=("chest", "abdomen")).sample()
    np.testing.assert_array_equal(Sampler(**settings).sample().image, given.image)

    write_mask(mask, torso() * 0)
    with pytest.raises(MaisiError, match=r"mask\.nii has no organ.*--region"):
        Sampler(**settings).sample()


def test_an_image_alone_has_no_label_and_no_background(sampler):
    volume = sampler(image_only=True, modality="mri_t2", size=(8, 12, 4), spacing=(1, 2, 3), guidance=2).sample()
    assert volume.label is None
    assert volume.image.shape == (8, 12, 4)
    assert volume.image.min() > 0
    np.testing.assert_array_equal(volume.affine, np.diag([1, 2, 3, 1]))


def test_anatomy_renumbers_the_label_and_leaves_the_image(sampler, mask):
    volume = sampler(mask=mask, anatomy=["Hepatic_tumor", 30]).sample()
    np.testing.assert_array_equal(volume.label, (torso() == 26) + 2 * (torso() == 30))
    np.testing.assert_array_equal(volume.image, sampler(mask=mask).sample().image)


def test_a_generated_mask_follows_the_sizes_and_the_grid(sampler):
    small, large = (
        sampler(anatomy_size={"liver": size}, mask_steps=3, size=(16, 16, 32)).sample() for size in (0.1, 0.9)
    )
    assert (small.label != large.label).any()
    assert small.label.shape == small.image.shape == (16, 16, 32)
    assert small.affine.diagonal().tolist() == [1.5, 1.5, 0.75, 1]


def test_sizes_that_are_left_out_come_from_the_nearest_training_mask(tmp_path):
    with pytest.raises(MaisiError, match="Add --download"):
        complete_sizes({"liver": 0.7}, tmp_path)
    (tmp_path / TABLE).write_text(json.dumps([{"organ_size": [size] * 5 + [-1] * 5} for size in (0.2, 0.6, 0.9)]))
    assert complete_sizes({"liver": 0.7}, tmp_path) == [0.6, 0.7, 0.6, 0.6, 0.6, *[-1] * 5]
    (tmp_path / TABLE).write_text('[{"organ_size": [1]}]')
    with pytest.raises(MaisiError, match="ten organ sizes"):
        complete_sizes({"liver": 0.7}, tmp_path)
    (tmp_path / TABLE).write_text(json.dumps([{"organ_size": [np.nan] * 10}]))
    with pytest.raises(MaisiError, match="nan is not a number"):
        complete_sizes({"liver": 0.7}, tmp_path)
    (tmp_path / TABLE).write_text("[" * 100_000)
    with pytest.raises(MaisiError, match="nested deeper"):
        complete_sizes({"liver": 0.7}, tmp_path)


def test_the_quality_check_names_the_organs_whose_median_is_off():
    labels = torch.from_numpy(torso())
    image = torch.where(labels == 1, 60.0, -800.0)
    image[4, 4:12, 1:7] = 1000  # a minority of the liver
    assert find_outliers(image, labels) == {}
    assert find_outliers(image + 500, labels) == {"liver": 560, "lung": -300}


def test_a_failed_check_is_retried_with_seeded_noise_and_the_first_image_stays_if_all_fail(sampler, mask, monkeypatch):
    def sample(*verdicts):
        remaining = iter(verdicts)
        monkeypatch.setattr(sampler_module, "find_outliers", lambda *_: next(remaining))
        return sampler(mask=mask, retries=2).sample(4)

    bad = {"liver": 500.0}
    first, second, again, hopeless = sample({}), sample(bad, {}), sample(bad, {}), sample(bad, bad, bad)
    assert [(v.record["attempts"], v.record["outliers"]) for v in (first, second, hopeless)] == [
        (1, {}),
        (2, {}),
        (3, bad),
    ]
    assert distance(second.image, first.image) > 0.1
    np.testing.assert_array_equal(again.image, second.image)
    np.testing.assert_array_equal(hopeless.image, first.image)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"mask_generation_diffusion_def": {"_target_": "scripts.own.MaskUNet"}},
            "cannot import the class scripts.own",
        ),
        ({"noise_scheduler": {"_target_": "NoSuchScheduler"}}, "cannot import the class NoSuchScheduler"),
        ({"noise_scheduler": "rflow"}, "has no _target_"),
        ({"noise_scheduler": {"_target_": "PNDMScheduler"}}, "must be RFlowScheduler"),
        ({"noise_scheduler": {"_target_": "DDPMScheduler", "num_train_timesteps": "9"}}, "must be an integer"),
        ({"output_size": [16, 16]}, "output_size must be three integers"),
        ({"autoencoder_def": {"_target_": "torch.nn.Identity"}}, "num_channels of autoencoder_def"),
        ({"autoencoder_def": None}, "has no autoencoder_def"),
        ({"latent_channels": None}, "cannot make the model's"),
    ],
)
def test_a_config_that_cannot_work_is_refused_with_the_cause(tmp_path, changes, message):
    with pytest.raises(MaisiError, match=message):
        Sampler(model=write_config(tmp_path / "model.json", **changes), eager=True).sample()


def test_what_would_spoil_a_trained_image_gives_a_warning(tmp_path, tiny, caplog):
    Sampler(model=write_config(tmp_path / "ddpm.json", "ddpm"), anatomy_size={"liver": 1}, mask_steps=3).check([0])
    assert "--steps 2 leaves noise" in caplog.text
    assert "--mask-steps 3 leaves noise" in caplog.text

    organs = write_mask(tmp_path / "organs.nii", torso() % 200)
    Sampler(model=tiny, mask=organs, weights=save_checkpoints(tmp_path, checkpoints(tiny))).check([0])
    assert "organs.nii has no label 200" in caplog.text


def test_an_unknown_keyword_lists_the_choices():
    with pytest.raises(MaisiError, match=r"no 'sise': choose from .*size"):
        Sampler(sise=(8, 8, 8))


def test_a_crop_gives_one_warning_with_a_size_that_covers_the_mask(sampler, mask, caplog):
    sampler(mask=mask, spacing=(1, 2, 0.5)).sample()
    (warning,) = caplog.messages
    assert "loses 1 of its 4 labels" in warning
    assert "--size 16 16 96 would cover it" in warning
    caplog.clear()
    for settings in ({"spacing": (1, 2, 0.5), "size": (16, 16, 96)}, {"spacing": (0.75, 2, 4)}):
        sampler(mask=mask, **settings).masks.check([0])
    assert not caplog.messages


def test_a_folder_among_the_masks_is_called_a_folder(sampler, tmp_path):
    (tmp_path / "sub.nii").mkdir()
    with pytest.raises(MaisiError, match=r"sub\.nii is a folder"):
        sampler(mask=tmp_path).sample()


def test_files_of_other_formats_among_the_masks_are_named(sampler, tmp_path, caplog):
    (masks := tmp_path / "masks").mkdir()
    (masks / "series").mkdir()
    for name in ("b.nrrd", "c.MHA", "IM0001", "dataset.json", ".DS_Store"):
        (masks / name).touch()
    names = "IM0001, b.nrrd, c.MHA, series/. To use a mask, save it as NIfTI"
    with pytest.raises(MaisiError, match=f"It holds {names}"):
        sampler(mask=masks)

    write_mask(masks / "a.nii", torso())
    assert sampler(mask=masks).sample(1).record["mask"] == str(masks / "a.nii")
    (warning,) = caplog.messages
    assert f"so not {names}" in warning

    for number in range(100):
        (masks / f"{number}.dcm").touch()
    sampler(mask=masks)
    assert ".dcm and 94 more" in caplog.text


def test_numpy_values_do_what_pythons_do(sampler, tmp_path):
    ours = sampler(size=(16, 16, 16), spacing=(1, 2, 3), guidance=1, steps=1, anatomy=[1])
    zooms, one = tuple(np.float32([1, 2, 3])), np.int64(1)
    numpys = sampler(size=np.full(3, 16), spacing=zooms, guidance=np.float32(1), steps=one, anatomy=np.array([1]))
    np.testing.assert_array_equal(numpys.sample(one).image, ours.sample(1).image)
    generate(numpys, tmp_path, seed=one, samples=one)
    assert generate(ours, tmp_path, seed=1)["samples"][0]["skipped"]


@pytest.mark.parametrize(
    "setting",
    [
        {"size": 16},
        {"size": {8, 16, 32}},
        {"size": (16, 16)},
        {"tile": np.full(3, 1.5)},
        {"steps": 2.5},
        {"guidance": "high"},
        {"guidance": 10**400},
        {"anatomy": range(10**30)},
        {"anatomy": itertools.count()},
        {"anatomy_size": "liver"},
    ],
)
def test_a_value_of_the_wrong_type_names_its_flag(sampler, setting):
    with pytest.raises(MaisiError, match=f"--{next(iter(setting)).replace('_', '-')} takes"):
        sampler(**setting)


@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("steps", "3", 3),
        ("steps", torch.tensor(3), 3),
        ("retries", False, 0),
        ("guidance", "2", 2.0),
        ("guidance", False, 0.0),
        ("max_memory", np.inf, np.inf),
        ("size", range(16, 40, 8), (16, 24, 32)),
        ("spacing", [torch.tensor(1), np.float16(2), 3], (1.0, 2.0, 3.0)),
        ("anatomy", "liver", ("liver",)),
        ("anatomy", [np.uint8(1), "3"], (1, "3")),
        ("modality", np.int64(3), 3),
    ],
)
def test_a_value_is_kept_in_pythons_own_type(sampler, name, given, meant):
    assert repr(getattr(sampler(**{name: given}).job.settings, name)) == repr(meant)


@pytest.mark.parametrize(("given", "meant"), [("false", False), ("True", True), (0, False), (np.True_, True)])
def test_a_switch_may_be_text(sampler, given, meant):
    assert (sampler(image_only=given).sample().label is None) == meant


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"download": "never"}, "--download takes true or false"),
        ({"mask": np.zeros((8, 8, 8))}, "--mask takes a path.*ndarray"),
        ({"weights": ["a", "b"]}, "--weights takes a path"),
        ({"max_memory": -1}, "positive number of GB"),
    ],
)
def test_a_setting_of_the_wrong_kind_is_refused(sampler, settings, message):
    with pytest.raises(MaisiError, match=message):
        sampler(**settings)


@pytest.mark.parametrize(
    ("free_gb", "cap", "beside"), [(100, None, 4), (8.0006, None, 2), (7, None, 0), (100, 100, 0)], ids=str
)
def test_a_warm_up_overlaps_the_builds_that_have_room(sampler, monkeypatch, free_gb, cap, beside):
    groups, model = [], sampler(anatomy_size={"liver": 0.5}, mask_steps=2, max_memory=cap, eager=False)
    uncompile(model.networks).controlnet.orig_forward = model.networks.controlnet.forward
    monkeypatch.setattr(sampler_module, "free_gb", lambda _: free_gb)
    monkeypatch.setattr(sampler_module, "denoising_gb", lambda *_: 4)
    monkeypatch.setattr(sampler_module, "side_by_side", lambda jobs: groups.append(side_by_side(jobs)))
    monkeypatch.setattr(model.networks, "_plans", None)
    model.warm_up(0)
    assert sum(map(len, groups)) == beside


def test_a_solver_is_checked_and_makes_other_volumes(sampler, tmp_path):
    with pytest.raises(MaisiError, match="--solver takes euler or multistep, not 'heun'"):
        sampler(solver="heun")
    with pytest.raises(MaisiError, match="is no rectified flow"):
        sampler(solver="multistep", model=write_config(tmp_path / "ddpm.json", "ddpm"))
    generate(sampler(), tmp_path / "out")
    assert generate(sampler(solver="euler"), tmp_path / "out")["samples"][0]["skipped"]
    with pytest.raises(MaisiError, match="other settings"):
        generate(sampler(solver="multistep"), tmp_path / "out")
    assert not np.array_equal(sampler(solver="multistep").sample().image, sampler().sample().image)


def test_weights_from_files_are_not_drawn_first(trained, monkeypatch):
    drawn, uniform = [], torch.Tensor.uniform_
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda *args, **kwargs: drawn.append(1) or uniform(*args, **kwargs))
    assert trained().networks.origin == "files" and not drawn
    assert trained(weights=None).networks.origin == "random" and drawn


def test_a_sample_needs_no_other_process_and_follows_from_its_seed_alone(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")  # with no address at which to meet
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    sampler = Sampler(size=(32, 32, 32), steps=1, eager=True)
    alone, _, foreseen = (sampler.sample(seed).image for seed in (5, 3, 5))
    assert np.array_equal(alone, foreseen)
