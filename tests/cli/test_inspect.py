import shutil
from collections import namedtuple
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from monai_trt import __version__, trt_compile
from monai_trt.cache.store import Entry, Store
from monai_trt.plan.manifest import Manifest

Pair = namedtuple("Pair", "logits total")


class Network(torch.nn.Linear):
    def forward(self, image):
        logits = super().forward(image)
        return Pair(logits, logits.sum())


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    with torch.no_grad():
        trt_compile(Network(3, 5), folder / "model", {"dynamic_batchsize": [1, 2, 8]})(torch.randn(2, 3))
    return folder


@pytest.fixture
def plan(built, bundle):
    shutil.copytree(built, "plans", symlinks=True)
    return Path("plans/model.plan").resolve()


def rewrite(plan, **changes):
    manifest = replace(Manifest.from_json(Entry(plan).record()), **changes)
    Store(str(plan.with_name("model"))).update(Entry(plan), manifest)


def test_it_describes_a_plan_by_any_of_its_names_without_the_models_classes(bundle, plan, monkeypatch):
    monkeypatch.delitem(globals(), "Pair")
    (text,) = {bundle.cli("inspect", path).out for path in (plan, plan.with_suffix(".json"), "plans/model.plan")}
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "inputs image: float32 [n0, 3]" in lines
    assert "outputs output_0: float32 [n0, 5]" in lines
    assert "ranges image: min [1, 3], opt [2, 3], max [8, 3]" in lines
    assert {"precision fp32", "fits here yes"} <= set(lines)
    assert f"{Entry(plan).record()['error']:.1e}" in text


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"environment": {"torch": "1.0"}}, f"torch is {torch.__version__} here, and was 1.0"),
        ({"backend": "tensorrt"}, "needs a GPU"),
    ],
)
def test_it_says_why_a_plan_does_not_fit(bundle, plan, monkeypatch, changes, reason):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    rewrite(plan, **changes)
    verdict = bundle.cli("inspect", plan).out.partition("fits here")[2]
    assert verdict.split()[0] == "no," and reason in verdict


def test_it_counts_the_layers_that_a_repair_kept_in_fp32(bundle, plan):
    rewrite(plan, precision="fp16", fp32_layers=("first", "second"))
    assert "fp16, with 2 of its layers in fp32" in bundle.cli("inspect", plan).out


def test_a_damaged_foreign_or_absent_plan_gives_one_message(bundle, plan):
    Path("monai.plan").write_bytes(b"ftrt")
    assert "not a plan of monai-trt's" in bundle.cli("inspect", "monai.plan").error
    assert "no plan file at absent.plan" in bundle.cli("inspect", "absent.plan").error
    plan.write_bytes(plan.read_bytes()[:-1])
    assert "checksum" in bundle.cli("inspect", plan).error
    manifest = plan.with_suffix(".json")
    manifest.write_text(manifest.read_text().replace("fp32", "fp16"))
    assert "is damaged" in bundle.cli("inspect", plan).error


@pytest.mark.parametrize("recorded", [{}, {"monai-trt sources": "0"}])
def test_a_plan_of_other_code_does_not_fit_though_the_version_is_the_same(bundle, plan, recorded):
    environment = Entry(plan).record()["environment"]
    del environment["monai-trt sources"]
    rewrite(plan, environment=environment | recorded)
    assert bundle.cli("inspect", plan).out.endswith("built again\n            monai-trt's own code has changed since\n")


def test_a_plan_of_the_first_release_will_be_built_again_because_of_its_version(bundle):
    (plan,) = Path(__file__).parents[1].glob("releases/0.1.0/plans/*.plan")
    described, _, verdict = bundle.cli("inspect", plan).out.partition("fits here   ")
    assert "output_0: float32 [n0, 2, 8, 8]" in described
    assert verdict.startswith("no, so it would be built again")
    assert f"monai-trt is {__version__} here, and was 0.1.0" in verdict and "own code" not in verdict


def test_a_folder_is_named_as_one(plan, bundle):
    assert "plans is a folder" in bundle.cli("inspect", "plans").error
