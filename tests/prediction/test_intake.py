"""Exports and lists of cases go in, and files for the next tool come out."""

import csv
import json
import shutil
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
import pytest
from pydicom import uid

from monai_trt import predict
from tests.ball import MILLILITRES, TO_LPS, assert_on_ball, dataset, voxels, write_nifti, write_series
from tests.prediction.samples import (
    ARGMAX,
    CENTRED,
    LOAD,
    assert_labels_ball,
    save,
    segment,
    step,
    write_ball_bundle,
)

PLAIN = {"pre": [*LOAD, CENTRED], "post": [ARGMAX, save(separate_folder=False)]}
CORONAL = [[-2, 0, 0], [0, 0, 2.25], [0, -1.8, 0]]


def files(scans):
    return [scan["files"][0].removesuffix("_trans.nii.gz") for scan in scans]


def volumes():
    return list(csv.DictReader(Path("out/volumes.csv").read_text("utf-8-sig").splitlines()))


@pytest.fixture
def export(bundle):
    """Two studies with folders of one name. One has two series, a scout and a report in its folder."""
    write_ball_bundle(bundle, **PLAIN)
    write_series("in/P1/S10", SeriesInstanceUID="2.25.11", SeriesDescription="Abdomen venous")
    write_series("in/P1/S10", axes=CORONAL, prefix="C", SeriesInstanceUID="2.25.12", SeriesNumber=3, Modality="MR")
    write_series("in/P1/S10", [9, 12], prefix="S", SeriesInstanceUID="2.25.13", ImageType=["", "", "LOCALIZER"])
    report = dataset(SOPClassUID=uid.XRayRadiationDoseSRStorage, SOPInstanceUID="2.25.14", Modality="SR")
    report.save_as("in/P1/S10/dose", implicit_vr=True, enforce_file_format=True)
    write_series("in/P2/S10", SeriesInstanceUID="2.25.21")
    Path("in/README.TXT").write_text("Open the viewer")


def test_an_export_gives_a_result_for_each_series_and_lists_the_rest(export):
    report = predict(".", "in", "out", eager=True)
    assert report["complete"] and sorted(files(report["scans"])) == ["S10", "S10_2", "S10_3"]
    for scan in report["scans"]:
        assert_labels_ball(scan)
    reasons = sorted(item["reason"] for item in report["left_out"])
    assert reasons[:2] == ["a localizer", "no image"] and "Dose SR" in reasons[2]


@pytest.mark.parametrize(("series", "uids"), [("VENOUS", [11]), (["mr", "2.25.21"], [12, 21]), ("CT", [11, 21])])
def test_series_chooses_by_description_modality_or_uid(export, series, uids):
    assert sorted(scan["series"]["uid"] for scan in segment("in", series=series)) == [f"2.25.{n}" for n in uids]


def test_a_series_that_is_not_there_lists_those_that_are(export):
    with pytest.raises(ValueError, match=r"2 CT Abdomen venous\): not chosen by --series"):
        segment("in", series="arterial")


def test_a_series_that_is_spread_over_folders_is_one_scan(bundle):
    write_ball_bundle(bundle, **PLAIN)
    write_series("in/ct/a", range(14)), write_series("in/ct/b", range(14, 24), numbers=range(15, 25))
    assert_labels_ball(*segment("in"))


def test_names_are_unique_and_stay_when_more_scans_come(bundle):
    write_ball_bundle(bundle, **PLAIN)
    write_series("in/1.2.840.7", SeriesInstanceUID="1.2.840.7"), write_nifti("in/s1/ct.nii.gz")
    assert files(segment("in")) == ["ct", "1.2.840.7"]
    write_series("in/1.2.840.8", SeriesInstanceUID="1.2.840.8"), write_nifti("in/s0/ct.nii.gz", voxels()[::-1])
    scans = segment("in")
    assert files(scans) == ["s0/ct", "ct", "1.2.840.7", "1.2.840.8"]
    assert [scan["state"] for scan in scans] == ["done", "skipped", "skipped", "done"]


def test_a_patients_name_is_in_no_log_file_name_or_report(bundle):
    write_ball_bundle(bundle, **PLAIN)
    name = {"PatientName": "Testfamily^Testgiven", "SeriesDescription": "Testgiven Testfamily"}
    write_series("in/TESTFAMILY_TESTGIVEN", **name)
    write_series("in/Testfamily, Testgiven/gap", [*range(9), *range(12, 24)], SeriesInstanceUID="2.25.9", **name)
    Path("in/TESTFAMILY_TESTGIVEN/Testgiven Testfamily.pdf").write_text("a letter")
    result = bundle.cli("predict", ".", "-i", "in", "-o", "out", "--eager", "--preview", "--also", "seg-nrrd")
    assert "1 of 2 scans failed" in result.error and "slices are missing" in result.err
    written = [file for file in Path("out").rglob("*") if file.is_file()]
    everything = str([result, written, [file.read_bytes() for file in written]]).lower()
    assert len(written) > 4 and "testfamily" not in everything and "testgiven" not in everything


def test_a_list_gives_channels_and_keys_and_a_wrong_case_fails_alone(bundle):
    renumber = "$lambda data: data | {'pred': data['pred'] * int(data['prompt'][0])}"
    write_ball_bundle(bundle, PLAIN["pre"], [ARGMAX, renumber, save()], channels=2)
    write_nifti("t1.nii.gz", voxels()[::-1]), write_nifti("t2.nii.gz"), write_nifti("far.nii.gz", axes=CORONAL)
    write_series("t2"), shutil.copy("t1.nii.gz", "b.nii.gz")
    rows = ["t1.nii.gz,t2.nii.gz,[4]", "b.nii.gz,t2,[6]", "far.nii.gz,t2.nii.gz,[4]", "gone.nii.gz,t2.nii.gz,[4]"]
    Path("cases.csv").write_text("\n".join(["image_0,image_1,prompt", *rows]))
    first, second, far, gone = segment("cases.csv")
    assert_labels_ball(first, 4), assert_labels_ball(second, 6)
    assert "on different grids" in far["error"] and "gone.nii.gz, which does not exist" in gone["error"]
    Path("cases.json").write_text(json.dumps({"test": [{"image": ["t1.nii.gz", "t2.nii.gz"], "prompt": [9]}]}))
    assert_labels_ball(*segment("cases.json"), 9)


def test_a_list_gives_the_further_files_that_a_bundle_loads(bundle):
    keys = ["image", "late"]
    pre = [step("LoadImaged", keys, ensure_channel_first=True), step("ConcatItemsd", keys) | {"name": "image"}, CENTRED]
    write_ball_bundle(bundle, pre, PLAIN["post"], channels=2)
    write_nifti("a.nii.gz", voxels()[::-1]), write_nifti("late.nii.gz")
    Path("cases.json").write_text(json.dumps([{"image": "a.nii.gz", "late": "late.nii.gz"}, "late.nii.gz"]))
    whole, lacking = segment("cases.json")
    assert_labels_ball(whole)
    assert "also reads late" in lacking["error"]


@pytest.mark.parametrize(("name", "cell"), [("rate, lévő", None), ("=1+1", "'=1+1"), ("1-2", "'1-2"), ("T1", None)])
def test_volumes_has_each_label_by_name_as_text_also_from_earlier_runs(bundle, name, cell):
    write_ball_bundle(bundle, **PLAIN, label=3, name=name)
    segment(write_nifti("a.nii.gz", unit="meter")), segment(write_series("b"))
    assert [(Path(row["scan"]).name, row["label"], row["name"]) for row in volumes()] == [
        (scan, "3", cell or name) for scan in ("a.nii.gz", "b")
    ]
    for row in volumes():
        assert int(row["voxels"]) == (voxels() > 0).sum() and float(row["ml"]) == pytest.approx(MILLILITRES, 0.03)


@pytest.mark.parametrize("slices", [range(24)[::-1], [*range(0, 12, 2), *range(12, 24)]], ids=["even", "uneven"])
def test_a_dicom_seg_has_the_ball_by_name_and_refers_to_its_scan(bundle, slices):
    highdicom = pytest.importorskip("highdicom")
    write_ball_bundle(bundle, **PLAIN, label=3, name="lép")
    (scan,) = segment(write_series("ct", slices, PatientBirthDate="00000000", SpacingBetweenSlices=4), also="dicom-seg")
    segmentation = highdicom.seg.segread(Path("out", scan["files"][1]))
    volume = segmentation.get_volume(combine_segments=True)
    assert_on_ball(volume.array, TO_LPS @ volume.affine)
    assert segmentation.get_segment_description(1).segment_label == "lép"
    assert (segmentation.StudyInstanceUID, segmentation.FrameOfReferenceUID) == ("2.25.1", "2.25.3")


@pytest.mark.parametrize("is_masks", [False, True])
def test_a_seg_nrrd_has_the_ball_by_name(bundle, is_masks):
    post = [ARGMAX | {"to_onehot": 4}, save()] if is_masks else PLAIN["post"]
    write_ball_bundle(bundle, PLAIN["pre"], post, label=3)
    (scan,) = segment(write_nifti("a.nii.gz", axes=CORONAL), also=["seg-nrrd"])
    array, header = nrrd.read(str(Path("out", scan["files"][1])))
    affine = TO_LPS @ nib.affines.from_matvec(np.array(header["space directions"])[-3:].T, header["space origin"])
    layer = array[int(header["Segment0_Layer"])] if is_masks else array
    assert_on_ball(layer == int(header["Segment0_LabelValue"]), affine)
    assert header["Segment0_Name"] == "ball" and "Segment1_Name" not in header


def test_series_and_hidden_patients_can_be_told_apart_and_keep_their_names_when_moved(export):
    for number, family in enumerate(("Onefamily", "Twofamily")):
        write_series(f"in/{family}/ct", PatientName=f"{family}^Given", SeriesInstanceUID=f"2.25.3{number}")
    first = segment("in")
    assert {row["scan"] for row in volumes()} == {scan["input"] for scan in first} and len(volumes()) == 5
    assert len({scan["input"] for scan in first}) == 5
    Path("in").rename("moved")
    again = segment("moved")
    assert files(again) == files(first) and {scan["state"] for scan in again} == {"skipped"} and len(volumes()) == 5


def test_a_new_result_brings_its_further_files_up_to_date(bundle):
    pytest.importorskip("highdicom")
    write_ball_bundle(bundle, **PLAIN)
    write_series("first/ct")
    predict(".", "first/ct", "out", eager=True, also=["dicom-seg", "seg-nrrd"], preview=True)
    further = sorted(file for file in Path("out").glob("ct_trans*") if file.suffix != ".gz")
    times = [file.stat().st_mtime_ns for file in further]
    (scan,) = predict(".", "first/ct", "out", eager=True, denormalize=True)["scans"]
    assert (scan["state"], scan["warnings"], len(further)) == ("done", [], 3)
    assert all(file.stat().st_mtime_ns > time for file, time in zip(further, times, strict=True))

    labels, header = nrrd.read("out/ct_trans.seg.nrrd")
    nrrd.write("out/ct_trans.seg.nrrd", labels * 2, header)
    second = write_nifti("second/ct.nii.gz")
    for state, count in ("done", 2), ("skipped", 1):
        (scan,) = predict(".", second, "out", eager=True, overwrite=True)["scans"]
        assert (scan["state"], len(scan["warnings"])) == (state, count)
        assert "ct_trans.seg.nrrd was edited" in scan["warnings"][-1] and "another scan" in scan["warnings"][-1]
    assert not Path("out/ct_trans.dcm").exists() and nrrd.read("out/ct_trans.seg.nrrd")[0].max() == 2


def test_a_corrected_result_is_counted_again(bundle, caplog):
    write_ball_bundle(bundle, **PLAIN)
    predict(".", [write_nifti("a.nii.gz"), write_nifti("b.nii.gz")], "out", eager=True)
    before, image = volumes(), nib.load("out/a_trans.nii.gz")
    labels = np.asarray(image.dataobj).copy()
    labels[0, 0, :3] = 7
    nib.Nifti1Image(labels, image.affine, image.header).to_filename("out/a_trans.nii.gz")
    predict(".", "b.nii.gz", "out", eager=True)
    ball, added, other = volumes()
    assert [ball, other] == before and (added["label"], added["voxels"]) == ("7", "3")
    Path("out/a_trans.nii.gz").write_bytes(b"cut")
    predict(".", "b.nii.gz", "out", eager=True)
    assert volumes() == before[1:] and "leaves out" in caplog.text
