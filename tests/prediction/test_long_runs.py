"""Bad scans, reruns, interruptions and other people's files, through the command line."""

import gzip
import json
import os
import re
import socket
import subprocess
import sys
import threading
import weakref
from functools import partial
from pathlib import Path

import pytest

from monai_trt import predict
from monai_trt.builder.loader import Loader
from monai_trt.prediction import scheduling
from monai_trt.prediction.bundle import saving
from monai_trt.prediction.bundle.model import BundleModel
from monai_trt.runs.claim import claim
from monai_trt.scans.case import source_digest
from tests.bundle.conftest import DIFFUSION
from tests.prediction.samples import ARGMAX, LOAD, config, contents, save, step, write_scan, write_series

IN_A_HANDLER = {"_target_": "PostProcessing", "transform": ARGMAX}
A = Path("out/a/a_trans.nii.gz")


@pytest.fixture
def run(bundle):
    bundle.write(config())
    for seed, name in enumerate("abc"):
        write_scan(f"in/{name}.nii.gz", seed=seed)
    return lambda *flags: bundle.cli("predict", ".", "--input", "in", "--output", "out", "--eager", *flags)


def states(output="out"):
    scans = json.loads(Path(output, "report.json").read_text())["scans"]
    return {Path(scan["input"]).name.partition(".")[0]: scan["state"] for scan in scans}


def made():
    return "".join(name for name, state in states().items() if state == "done")


def test_each_bad_scan_is_named_and_the_rest_go_on(run):
    good = Path("in/a.nii.gz").read_bytes()
    bad = {"cut.nii.gz": good[:-900], "empty.nii": b"", "page.nii.gz": b"<html>", "text.nrrd": b"NRRD0004\n"}
    bad |= {"checksum.nii.gz": good[:-8] + b"\0\0\0\0" + good[-4:], "short.nii": gzip.decompress(good)[:-50]}
    for name, content in bad.items():
        Path("in", name).write_bytes(content)
    Path("in/gone.nii").symlink_to("nowhere")
    (write_series("in/torn") / "1.2.3-4.dcm").write_bytes(b"")
    write_scan("in/series.nii.gz", shape=(8, 8, 8, 3))  # which reads well, and has too many channels

    result = run()
    assert result.error.startswith("9 of 12 scans failed") and made() == "abc" and len(contents("out")) == 3
    for name in (*bad, "gone.nii", "torn", "series.nii.gz"):
        assert f"{Path('in', name).absolute()}: " in result.err
    assert "the slice 1.2.3-4.dcm is damaged" in result.err


def test_a_folder_without_scans_is_refused(run, bundle):
    error = bundle.cli("predict", ".", "--input", "configs", "--output", "out").error
    assert "holds no DICOM slices and no file that ends in .nii" in error


def test_a_format_that_needs_itk_says_so(run, monkeypatch):
    monkeypatch.setattr("monai_trt.scans.case.find_spec", lambda name: None)
    Path("in/d.mha").write_text("ObjectType = Image")
    assert "d.mha: .mha files are read with ITK. Run `pip install SimpleITK`" in run().err and made() == "abc"


def test_a_rerun_makes_only_what_is_missing_or_was_made_from_something_else(run, bundle):
    assert (run().code, made()) == (0, "abc")
    written, first = A.stat().st_mtime_ns, contents("out")
    os.utime("in/a.nii.gz")
    assert (run().code, made(), A.stat().st_mtime_ns) == (0, "", written)
    A.write_bytes(A.read_bytes()[:-40])
    Path("out/c/c_trans.nii.gz").unlink()
    assert (run().code, made(), contents("out")) == (0, "ac", first)
    write_scan("in/b.nii.gz", seed=9)
    assert (run("--overwrite").code, made()) == (0, "b")
    assert (run("--preview").code, made(), len(contents("out"))) == (0, "abc", 6)
    assert (run().code, made(), len(contents("out"))) == (0, "", 6)
    drawn = (preview := Path("out/a/a_trans_preview.png")).stat().st_mtime_ns
    assert (run("--inferer#overlap", 0.5).code, made(), len(contents("out"))) == (0, "abc", 6)
    assert preview.stat().st_mtime_ns > drawn
    bundle.write(config())  # with new weights
    assert (run("--inferer#overlap", 0.5).code, made()) == (0, "abc")


def test_a_scan_in_two_files_changes_with_its_voxels(tmp_path):
    scan = tmp_path / "a.v1.mhd"
    scan.write_text("ElementDataFile = a.v1.raw")
    digests = set()
    for name, content in (("a.v1.raw", "1"), ("a.v1.raw", "2"), ("a.v2.raw", "3")):
        (tmp_path / name).write_text(content)
        digests.add(source_digest(scan))
    assert len(digests) == 2


def test_a_terminal_gets_a_bar_with_the_time_left(run, monkeypatch):
    monkeypatch.setattr(scheduling, "shows_progress", lambda: True)
    monkeypatch.setattr(scheduling, "tqdm", partial(scheduling.tqdm, mininterval=0))
    assert re.search(r"2/3 \[\d\d:\d\d<\d\d:\d\d", run().err)


def test_further_scans_are_read_during_the_first_build(run, monkeypatch):
    read, build, is_read, seen = BundleModel.read, Loader.build, threading.Semaphore(0), []

    def build_once_all_are_read(*args, **kwargs):
        seen.extend(is_read.acquire(timeout=60) for _ in "abc"[len(seen) :])
        return build(*args, **kwargs)

    monkeypatch.setattr(scheduling, "usable_cores", lambda: 4)
    monkeypatch.setattr(BundleModel, "read", lambda *args: (read(*args), is_read.release())[0])
    monkeypatch.setattr(Loader, "build", build_once_all_are_read)
    predict(".", "in", "out")
    assert seen == [True] * 3 and made() == "abc"


def test_files_of_others_and_corrected_results_are_never_replaced(run):
    theirs = write_scan("out/b/b_trans.nii.gz").read_bytes()
    assert "b_trans.nii.gz is not monai-trt's" in run().err and made() == "ac"
    corrected = write_scan(A, seed=5).read_bytes()
    result = run("--inferer#overlap", 0.5)
    assert result.code == 1 and "was changed after monai-trt wrote it" in result.err and made() == "c"
    assert (A.read_bytes(), Path("out/b/b_trans.nii.gz").read_bytes()) == (corrected, theirs)
    Path("out/report.json").write_text('{"mine": 1}')
    assert "report.json is not monai-trt's" in run().error


def test_results_beside_their_scans_are_not_taken_for_scans(run):
    assert run("--output", "in").code == run("--output", "in").code == 0
    assert states("in") == dict.fromkeys("abc", "skipped")
    assert "is an input of this run" in run("--output", "in", "--input", "in/a/a_trans.nii.gz").error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--also", "dicom-seg"], "needs scans in DICOM"),
        (["--also", "stl"], "takes dicom-seg and seg-nrrd"),
        (["--checkpoint", "mine.pt"], "The nearest is --checkpointloader"),
        (["--input", "typo"], "typo: there is no such file"),
        (["--input", ""], "--input must be a path"),
        (["--compare", -1], "--compare takes a number of scans"),
        (["--output_dir", "x"], "--output takes the place"),
        (["--output", "model.pt"], "that is a file"),
        (["--checkpointloader#load_path", "none.pt"], "none.pt"),
        (["--nothing#here", 1], "an item that the config does not have"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_anything_is_written(run, flags, message):
    assert message in run(*flags).error and not Path("out").exists()


@pytest.mark.parametrize(
    ("other", "missing"),
    [
        (DIFFUSION, "no evaluator"),
        (config(postprocessing=None), "no postprocessing"),
        (config(post=[ARGMAX]), "no SaveImaged"),
        (config(preprocessing=None), "no preprocessing"),
        (config([step("LoadImaged", ["t1", "t2"])]), "several files for each scan: t1, t2"),
        (config(dataset={"_target_": "PatchWSIDataset"}), "a PatchWSIDataset"),
        (config(evaluator=config()["evaluator"] | {"val_handlers": [IN_A_HANDLER]}), "in a handler"),
        (config(run=[]), "never runs the evaluator"),
        (
            config(post=[save(output_name_formatter="$lambda meta, _: {'subject': meta['id']}")]),
            "more than a scan's path",
        ),
    ],
)
def test_a_bundle_of_another_shape_is_pointed_to_run(run, bundle, other, missing):
    bundle.write(other)
    error = run().error
    assert missing in error and "`monai-trt run`" in error and not Path("out").exists()


def test_what_only_run_would_do_is_warned_of(run, bundle):
    dataset = config()["dataset"] | {"data": [{"image": "x.nii", "prompt": [3]}]}
    bundle.write(config(LOAD, dataset=dataset, run=["$@evaluator.run()", "$print('the end')"]))
    result = run("--evaluator#val_handlers", [{"_target_": "ignite.handlers.Timer"}])
    assert result.code == 0 and "Timer, $print('the end')" in result.err and "each scan prompt" in result.err


def test_an_interruption_keeps_what_is_finished(run, monkeypatch):
    segment, calls = BundleModel.segment, []

    def interrupted(*args):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return segment(*args)

    monkeypatch.setattr(BundleModel, "segment", interrupted)
    assert (run().code, states()) == (130, {"a": "done", "b": "pending", "c": "pending"})
    (left := Path("out/a/.a_trans.nii.gz.0123.part")).touch()  # as a kill would leave it
    assert (run().code, made(), left.exists()) == (0, "bc", False)


def test_a_full_disk_leaves_the_earlier_result_whole_and_ours(run, monkeypatch):
    def full(stream, *_):
        stream.write(b"half")
        raise OSError(28, "No space left on device")

    run()
    earlier = contents("out")
    with monkeypatch.context() as patches:
        patches.setattr(saving, "write_nifti", full)
        assert "No space left" in run("--inferer#overlap", 0.5).err and contents("out") == earlier
    assert (run().code, made()) == (0, "")


def test_two_runs_do_not_share_a_folder(run):
    run()
    with claim(Path("out/.monai-trt/lock"), "", ""):
        assert "another run is writing" in run().error


def test_few_scans_are_in_memory_however_many_there_are(run, monkeypatch):
    read, images, alive = BundleModel.read, [], []

    def watched(*args):
        images.append(weakref.ref((data := read(*args)).image))
        alive.append(sum(image() is not None for image in images))
        return data

    monkeypatch.setattr(BundleModel, "read", watched)
    for index in range(40):
        os.link("in/a.nii.gz", f"in/{index}.nii.gz")
    assert predict(".", "in", "out", eager=True)["complete"]
    assert len(alive) == 43 and max(alive) <= 15


def test_torchrun_shares_the_scans_out(run):
    Path("in/bad.nii").touch()
    Path("in/bad2.nii").touch()  # one for each process
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    command = ["-m", "monai_trt", "predict", ".", "--input", "in", "--output", "out", "--eager"]
    ended = subprocess.run(
        [*torchrun, "--master-addr=127.0.0.1", *command], capture_output=True, text=True, timeout=300
    )
    assert ended.returncode and "2 of 5 scans failed" in ended.stderr and made() == "abc"
    processes = json.loads(Path("out/report.json").read_text())["processes"]
    assert [process["seconds"]["infer"] > 0 for process in processes] == [True, True]
