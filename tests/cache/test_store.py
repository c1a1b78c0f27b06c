import errno
import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch

from monai_trt import release, trt_compile
from monai_trt.cache import store
from tests.helpers import DEVICE, Net, check, output_of, rand, record, start_python, unhooked, warnings_in

WORKERS = """
    import multiprocessing, os, signal, sys
    import onnxscript, torch._dynamo  # once for all four processes, since it takes longer than their work
    from monai_trt import trt_compile

    def work(dies):
        from tests.helpers import DEVICE, Net, check, rand, record  # CUDA would not survive the fork

        def replace(source, target, rename=os.replace):  # with the plan written but not yet in place
            os.kill(os.getpid(), signal.SIGKILL) if dies and str(target).endswith(".plan") else rename(source, target)

        os.replace = replace
        torch.manual_seed(0)
        model = trt_compile(Net().to(DEVICE).eval(), sys.argv[1], {"precision": "fp32"})
        check(model, rand())
        os.write(1, b"%d" % record(model).builds)

    for count, dies in (1, True), (3, False):
        workers = [multiprocessing.get_context("fork").Process(target=work, args=[dies]) for _ in range(count)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
            assert worker.exitcode == (-signal.SIGKILL if dies else 0)
"""


def counts(model):
    return record(model).builds, record(model).loads


@pytest.fixture
def built(hook):
    check(model := hook(Net()), rand())
    return model


def test_processes_that_start_together_build_once_after_a_kill(base, hook, monkeypatch):
    assert sorted(output_of(start_python(WORKERS, base))) == ["0", "0", "1"]
    assert not os.path.exists(f"{base}.plan.partial")

    monkeypatch.setattr(torch.export, "export", None)
    check(model := hook(Net()), rand())
    assert counts(model) == (0, 1)


def _edit_manifest(plan, edit):
    manifest = json.loads(plan.with_suffix(".json").read_text())
    edit(manifest)
    plan.with_suffix(".json").write_text(json.dumps(manifest))


DAMAGE = {
    "truncated": lambda plan: plan.write_bytes(plan.read_bytes()[:-9]),
    "altered": lambda plan: plan.write_bytes(plan.read_bytes()[:-1] + b"?"),
    "missing": Path.unlink,
    "no manifest": lambda plan: plan.with_suffix(".json").unlink(),
    "binary manifest": lambda plan: plan.with_suffix(".json").write_bytes(b"\xff\x00"),
    "foreign manifest": lambda plan: plan.with_suffix(".json").write_text("[1]"),
    "newer format": lambda plan: _edit_manifest(plan, lambda manifest: manifest.update(format=store.FORMAT + 1)),
    "edited manifest": lambda plan: _edit_manifest(plan, lambda m: m["plan"]["outputs"][0].update(dtype="float16")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_plan_is_rebuilt(built, damage):
    DAMAGE[damage](Path(record(built).plans[0]))
    for expected in [(2, 0), (2, 1)]:
        release(built)
        check(built, rand())
        assert counts(built) == expected


def test_another_plan_under_our_name_is_rebuilt(built, hook):
    check(other := hook(Net()), rand())
    for suffix in (".plan", ".json"):
        shutil.copy(*(Path(record(model).plans[0]).with_suffix(suffix) for model in (other, built)))
    release(built)
    check(built, rand())
    assert counts(built) == (2, 0)


def test_timestamp(built, hook):
    for timestamp, expected in [(time.time() - 100, (0, 1)), (time.time() + 1, (1, 0))]:
        check(model := hook(unhooked(built), timestamp=timestamp), rand())
        assert counts(model) == expected


def test_monais_name_points_to_the_latest_plan_unless_it_is_not_ours(built, base):
    pointer = Path(f"{base}.plan")
    check(built, rand(3, 4))
    assert pointer.samefile(record(built).plans[1])
    pointer.unlink()
    pointer.write_text("MONAI's")
    check(built, rand(1, 4))
    assert pointer.read_text() == "MONAI's"


def test_a_moved_folder_with_an_odd_name_still_loads(built, tmp_path):
    odd = tmp_path / "my [ü] models*"
    odd.mkdir()
    for file in tmp_path.glob("model.pt.*.[pj]*n"):
        shutil.copy(file, odd)
    for name, expected in [("model.pt", (0, 1)), ("模型 (1)+.pt", (1, 0)), ("模型 (1)+.pt", (0, 1))]:
        check(model := trt_compile(unhooked(built), odd / name, {"precision": "fp32"}), rand())
        assert counts(model) == expected


def test_a_read_only_folder(built, hook, tmp_path, monkeypatch):
    access = os.access  # permissions alone would not stop root
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != tmp_path and access(path, mode))
    files = sorted(tmp_path.iterdir())
    for expected in [(1, 1), (0, 2)]:
        check(model := hook(unhooked(built)), rand())
        check(model, rand(3, 4))
        assert counts(model) == expected
    assert Path(record(model).plans[1]).is_relative_to(store.user_cache()) and sorted(tmp_path.iterdir()) == files


def test_a_folder_in_which_even_root_cannot_write():
    check(model := trt_compile(Net().to(DEVICE), "/proc/model.pt", {"precision": "fp32"}), rand())
    assert Path(record(model).plans[0]).is_relative_to(store.user_cache())


def test_a_full_disk_loses_no_result(hook, tmp_path, monkeypatch, caplog):
    write = Path.write_bytes

    def full(path, data):
        write(path, data[:10])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", full)
    model = hook(Net())
    check(model, rand()), check(model, rand())
    assert counts(model) == (1, 0) and "No space left" in warnings_in(caplog)[0]
    assert [file for file in tmp_path.iterdir() if file.suffix != ".lock"] == []


def test_only_our_least_recently_used_plans_are_evicted(built, base, monkeypatch):
    monkeypatch.setattr(store, "MAX_PLANS", 2)
    foreign = [Path(f"{base}.{name}") for name in (f"{'0' * 32}.plan", f"{'0' * 32}.json", "old.plan")]
    for file in foreign:
        file.write_text("{}")
    for shape in (4,), (2, 4), (1, 2, 4):
        release(built)
        check(built, rand(*shape))
    assert [os.path.exists(plan) for plan in record(built).plans] == [True, False, True]
    assert all(file.exists() for file in foreign)
