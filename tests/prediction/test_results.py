"""The files are those that MONAI writes, whatever the bundle and the scan."""

import json
import os
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image

from monai_trt import predict
from monai_trt.prediction.bundle import inversion
from tests.prediction.samples import (
    ARGMAX,
    GRID,
    GRIDS,
    LOAD,
    MOST_WRONG,
    SCALE,
    SOFTMAX,
    assert_as_monai,
    config,
    contents,
    invert,
    save,
    step,
    tissue,
    write_scan,
    write_series,
)

IN_NUMPY = "$lambda x: x * float(np.asarray(x.cpu()).std() > 0)"
MASKS = [step("Activationsd", "pred", sigmoid=True), invert(False), step("AsDiscreted", "pred", threshold=0.5)]
SLICES = {"_target_": "torch.nn.Conv2d", "in_channels": 1, "out_channels": 3, "kernel_size": 1}
BUNDLES = {
    "probabilities inverted": config(),
    "labels inverted": config(post=[SOFTMAX, ARGMAX, invert(True), save(output_dtype="uint8", separate_folder=False)]),
    "cropped before resampling": config([*LOAD, SCALE, step("CropForegroundd", source_key="image"), *GRID]),
    "cropped after, and reoriented last": config(
        [*LOAD, GRID[1], step("CropForegroundd", source_key="image"), GRID[0]]
    ),
    "normalised": config([*LOAD, *GRID, step("NormalizeIntensityd", nonzero=True)], [ARGMAX, invert(True), save()]),
    "a mask for each class": config(post=[*MASKS, save(output_dtype=None, output_ext=".nii")]),
    "two savers": config(
        post=[SOFTMAX, invert(False), save(output_dir="$@output_dir + '/soft'"), ARGMAX, save(output_postfix="")]
    ),
    "resampled by the saver": config(post=[ARGMAX, save(resample=True)]),
    "transforms of its own": config(
        [*LOAD, GRID[0], step("Lambdad", func=IN_NUMPY, track_meta=False), GRID[1], SCALE],
        [ARGMAX, step("KeepLargestConnectedComponentd", "pred"), invert(True), step("ToNumpyd", "image"), save()],
    ),
    "lists beside the image": config([*LOAD, *GRID, SCALE, "$lambda data: data | {'clicks': [[1, 2], [3, 4]]}"]),
    "lazy": config(preprocessing={"_target_": "Compose", "transforms": [*LOAD, *GRID, SCALE], "lazy": True}),
    "slices": config(network_def=SLICES, inferer={"_target_": "SliceInferer", "roi_size": [8, 8], "spatial_dim": 2}),
    "no windows": config(inferer={"_target_": "SimpleInferer"}),
    "a smaller output": config(post=[ARGMAX, save()], network_def=config()["network_def"] | {"stride": 2}),
    "weights loaded by a step of run": config(
        initialize=[], run=["$@checkpointloader(@evaluator)", "$@evaluator.run()"]
    ),
}


@pytest.mark.parametrize("kind", BUNDLES)
def test_every_kind_of_bundle_writes_monais_files(bundle, monkeypatch, kind):
    monkeypatch.setattr(inversion, "SLAB_VALUES", 20_000)
    bundle.write(BUNDLES[kind])
    scans = [write_scan(f"in/{grid}.nii.gz", grid, seed=seed) for seed, grid in enumerate(GRIDS)]
    scans.append(write_scan("in/smaller than a window.nii.gz", "sagittal", (11, 8, 5)))
    report = predict(".", "in", "out", eager=True, denormalize=True)
    assert [scan["error"] for scan in report["scans"]] == [None] * 6
    # A GPU's resampling leaves other voxels at exactly zero, and `nonzero` passes over those.
    assert_as_monai("out", scans, MOST_WRONG * (4 if kind == "normalised" else 1))


def test_an_engine_serves_all_windows_and_compare_reports_the_agreement(bundle):
    bundle.write(config())
    scans = [write_scan(f"in/{grid}.nii.gz", grid) for grid in ("halves", "oblique")]
    report = predict(".", scans, "out", compare=1)
    (network,) = report["networks"]
    assert (network["builds"], network["state"], network["fallback_calls"]) == (1, "engine", 0)
    first, second = (scan["comparison"] for scan in report["scans"])
    assert first["equal"] >= 1 - MOST_WRONG and first["worst_dice"] >= 1 - 30 * MOST_WRONG
    assert min(first["seconds"], first["monai_seconds"]) > 0
    assert second is None
    assert_as_monai("out", scans)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf_8_reach_every_file_and_the_log(bundle, caplog):
    bundle.write(config())
    name = os.fsdecode(b"caf\xe9")
    scan = write_scan(f"{name}/{name}.nii.gz")
    Path(name, f"{name}_empty.nii.gz").touch()
    result = bundle.cli("predict", ".", "-i", name, "-o", f"{name}.out", "--eager", "--preview", "--also", "seg-nrrd")
    assert result.code == 1 and r"caf\udce9_empty.nii.gz" in result.err and "Traceback" not in result.err
    good, empty = json.loads(Path(f"{name}.out/report.json").read_text("utf-8"))["scans"]
    assert Path(good["input"]).samefile(scan) and f"{name}_empty" in empty["error"]
    assert [Path(f"{name}.out", file).exists() for file in good["files"]] == [True] * 3
    assert r"caf\udce9.nii.gz" in Path(f"{name}.out/volumes.csv").read_text("utf-8")
    caplog.set_level("CRITICAL", "monai_trt")  # pytest's workers cannot send a log with that name
    assert [item["state"] for item in predict(".", name, f"{name}.out", eager=True)["scans"]] == ["skipped", "failed"]


def test_compare_notices_a_fault_of_ours(bundle, monkeypatch):
    bundle.write(config())
    grids = inversion._grids
    monkeypatch.setattr(inversion, "_grids", lambda *args: ((rows, grid + 0.2) for rows, grid in grids(*args)))
    (scan,) = predict(".", write_scan("a.nii.gz"), "out", compare=5, eager=True)["scans"]
    assert scan["comparison"]["equal"] < 0.9 and scan["comparison"]["worst_dice"] < 0.8


@pytest.mark.parametrize(("dynamic", "counts"), [(True, (2, 6, 0)), (False, (4, 5, 1))])
def test_without_windows_scans_of_many_sizes_cost_few_builds(bundle, dynamic, counts):
    bundle.write(BUNDLES["no windows"] | {"trt_args": {"dynamic": dynamic}})
    depths = 12, 9, 12, 7, 10, 8
    scans = [write_scan(f"in/{index}.nii.gz", shape=(26, 22, depth)) for index, depth in enumerate(depths)]
    (network,) = predict(".", "in", "out")["networks"]
    assert (network["builds"], network["engine_calls"], network["fallback_calls"]) == counts
    assert_as_monai("out", scans)


def test_scans_in_every_format_and_under_any_name(bundle):
    bundle.write(config())
    names = ["a b.v1.nii.gz", "患者 #1 @x.nii", "deep/er/$c.nii.gz"]
    scans = [write_scan(f"in/{name}") for name in names] + [write_series("in/ct"), write_series("in/p/bare", "")]
    header = {"space": "left-posterior-superior", "space directions": GRIDS["oblique"], "space origin": [1, 2, 3]}
    pytest.importorskip("nrrd").write("in/d.nrrd", tissue(), header)
    for clutter in ("notes.txt", "._a b.v1.nii.gz", "screenshot.png", ".hidden/e.nii"):
        Path("in", clutter).parent.mkdir(exist_ok=True)
        Path("in", clutter).write_text("not a scan")
    Path("in/deep/back").symlink_to(Path("in").absolute())
    output = "out #2 @home %x $y"
    assert len(predict(".", ["in", scans[0]], output, eager=True)["scans"]) == 6
    assert_as_monai(output, [*scans, "in/d.nrrd"])


def test_pictures_are_written_by_monais_own_writer_and_previewed(bundle):
    network = SLICES | {"in_channels": 3}
    pre = [*LOAD, step("Resized", spatial_size=[16, 16], mode="bilinear"), step("ScaleIntensityd", minv=-9, maxv=9)]
    post = [invert(False), ARGMAX, save(output_ext=".png")]
    bundle.write(config(pre, post, network_def=network, inferer={"_target_": "SimpleInferer"}))
    Path("in").mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (20, 30, 3), np.uint8)).save("in/a.jpg")
    assert not predict(".", "in", "out", eager=True, preview=True)["scans"][0]["warnings"]
    preview = Path("out/a/a_trans_preview.png")
    assert np.asarray(Image.open(preview))[100:300].std(axis=(0, 1)).min() > 10
    preview.unlink()
    assert_as_monai("out", ["in/a.jpg"])


def test_results_stay_under_the_output_whatever_the_savers_folders(bundle):
    bundle.write(config(post=[ARGMAX, save(data_root_dir="/data/set", output_dir="fixed", separate_folder=False)]))
    predict(".", write_scan("in/p1/ct.nii.gz").parents[1], "out", eager=True)
    assert list(contents("out")) == ["p1/ct_trans.nii.gz"] and not Path("fixed").exists()


def test_each_bundle_gets_its_own_scripts_and_an_edit_to_them_counts(bundle, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    bundle.write(config(post=[ARGMAX, {"_target_": "scripts.own.Fill"}, save()]))
    Path("scripts").mkdir()
    Path("scripts/__init__.py").touch()
    scan = write_scan("a.nii.gz")
    for label in (5, 300):
        source = (
            f"class Fill:\n    def __call__(self, data):\n        return data | {{'pred': data['pred'] * 0 + {label}}}"
        )
        Path("scripts/own.py").write_text(source)
        predict(".", scan, "out", eager=True)
        assert np.unique(nib.load("out/a/a_trans.nii.gz").dataobj).tolist() == [label]


def test_a_scan_that_does_not_fit_the_device_is_tried_again_on_the_host(bundle, monkeypatch):
    bundle.write(config())
    failures, grids = [torch.OutOfMemoryError("no room")], inversion._grids

    def short_of_memory(*args):
        if failures:
            raise failures.pop()
        return grids(*args)

    monkeypatch.setattr(inversion, "_grids", short_of_memory)
    (scan,) = predict(".", write_scan("a.nii.gz"), "out", eager=True)["scans"]
    assert (failures, scan["state"], scan["transforms_on"]) == ([], "done", "cpu")
    assert_as_monai("out", ["a.nii.gz"])
