import logging
import re
from pathlib import Path

import pytest

from tests.bundle.conftest import FROM_MONAI, SEGMENTATION

WITH_STATS = SEGMENTATION | {"handlers": ["@loader", {"_target_": "StatsHandler", "name": "stats"}]}
BRANCHING = WITH_STATS | {"network_def": "$parts.Branching(1, 2, 1)"}
HANDLER = {"_target_": "TrtHandler", "model": "@network", "base_path": "model"}


@pytest.fixture
def reports(bundle, caplog, monkeypatch):
    """What Ignite and StatsHandler have logged of a failure."""
    monkeypatch.setattr(logging.getLogger("stats"), "handlers", [caplog.handler])
    return lambda: [record for record in caplog.records if "exception" in record.getMessage().lower()]


@pytest.mark.parametrize("command", ["run", "build"])
def test_a_failed_export_is_told_once_with_its_cause_and_a_flag(bundle, reports, command):
    bundle.write(BRANCHING)
    cause, cure = bundle.run("--trt", "network", command=command).error.splitlines()
    assert cause.endswith("of type Branching: a branch or a size depends on a tensor's values.")
    assert cure.startswith("  Add --trt_args#fallback True to run")
    assert not reports()


@pytest.mark.parametrize(
    ("overlay", "flags"),
    [
        ({}, ["--trt", "network"]),
        ({"fast": {"precision": "fp32"}, "trt_args": "@fast"}, ["--trt", "network"]),
        (FROM_MONAI | {"fast": {}, "network": "$trt_compile(@network_def, @checkpoint, args=@fast)"}, []),
        ({"fast": {"precision": "fp32"}, "+handlers": [HANDLER | {"args": "@fast"}]}, []),
        ({"+handlers": [HANDLER | {"args": {"precision": "fp32"}}]}, []),
    ],
)
def test_the_flag_that_is_offered_works(bundle, overlay, flags):
    bundle.write(BRANCHING, overlay)
    cure = re.search(r"Add (--.*) to run", bundle.run(*flags).error)[1].split()
    assert bundle.run(*flags, *cure).table == {"network": ("fallback", 0, 0, 0, 4)}


@pytest.mark.parametrize(
    "overlay", [FROM_MONAI | {"network": "$trt_compile(@network_def, @checkpoint)"}, {"+handlers": [HANDLER]}]
)
def test_no_flag_is_offered_for_options_that_none_reaches(bundle, overlay):
    bundle.write(BRANCHING | {"trt_args": {}}, overlay)
    assert "Add 'fallback': True to the args that the bundle gives" in bundle.run().error


def test_a_failure_that_the_bundle_catches_is_still_logged(bundle, reports):
    bundle.write(BRANCHING | {"run": "$parts.survive(@evaluator)"})
    assert bundle.run("--trt", "network").code == 0
    assert "Cannot export" in reports()[0].getMessage()


def test_a_failure_of_the_bundles_own_keeps_its_logged_traceback(bundle, reports):
    bundle.write(WITH_STATS)
    assert "ZeroDivisionError" in bundle.run("--evaluator#prepare_batch", "$lambda *_: 1 / 0").error
    assert any(record.exc_info for record in reports())


@pytest.mark.parametrize(
    "run",
    [
        "$@evaluator.run()",
        "$torch.load(open(@checkpoint, 'rb'))",
        "$torch.load(parts.Path(@checkpoint).resolve())",
        "$torch.jit.load(@checkpoint)",
    ],
)
@pytest.mark.parametrize(("start", "fault"), [(b"", "is truncated"), (b"version https://git-lfs", "is a Git LFS")])
def test_a_bad_checkpoint_is_named_once_however_it_is_loaded(bundle, reports, run, start, fault):
    bundle.write(WITH_STATS | {"run": run})
    Path("model.pt").write_bytes(start + Path("model.pt").read_bytes()[:999])
    (line,) = bundle.run().error.splitlines()
    assert f"model.pt {fault}" in line and not reports()
