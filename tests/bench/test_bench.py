import json
import multiprocessing
from types import SimpleNamespace

import pytest
import torch

from monai_trt.bench import suite
from monai_trt.bench.measure import Result
from monai_trt.bench.trained import CHECKPOINTS
from monai_trt.bench.workloads import SEEDED, Setting, make_workload
from monai_trt.cli import main
from tests.helpers import DEVICE


def test_a_quick_run(tmp_path, capsys, monkeypatch):
    if DEVICE.type == "cpu":  # its three processes then import the libraries once, which CUDA would not survive
        server = multiprocessing.get_context("forkserver")
        server.set_forkserver_preload(["monai_trt.bench.suite", "torch._dynamo", "torch.onnx._internal.exporter._core"])
        monkeypatch.setattr("monai_trt.bench.processes.multiprocessing", SimpleNamespace(get_context=lambda _: server))
    runners = ["eager", "monai_trt", "plain", "onnxruntime"]
    files = ["--json", f"{tmp_path}/out.json", "--chart", f"{tmp_path}/out.svg"]
    assert main(["bench", "--quick", "--work", "unet-2d", "--runner", *runners, "--profile", "--jobs=2", *files]) == 0
    printed = capsys.readouterr().out
    results = {result["runner"]: result for result in json.loads((tmp_path / "out.json").read_text())["results"]}
    absent = results.pop("onnxruntime" if DEVICE.type == "cuda" else "plain")
    assert absent["ms"] is None and absent["reason"] in printed
    assert len(results) == 3 and all(result["ms"] > 0 and result["error"] < 2e-2 for result in results.values())
    assert results["monai_trt"]["error"] > 0 and results["monai_trt"]["warm_s"] > 0
    if DEVICE.type == "cuda":
        assert 0 < results["monai_trt"]["share_of_limit"] < 1 and results["monai_trt"]["bound"] in printed
    assert results["monai_trt"]["loaded_guards_ms"] is not None and "with load" in printed
    slowest, ms = max(results["monai_trt"]["layers"], key=lambda layer: layer[1])
    assert ms > 0 and slowest in printed and "times as fast as eager" in printed
    assert f">{results['eager']['ms'] / results['monai_trt']['ms']:.1f}<" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(("eager_ms", "message"), [(None, "nothing could be measured"), (1.0, "--chart needs times")])
def test_a_run_with_too_few_times_fails_and_keeps_its_reasons(tmp_path, capsys, monkeypatch, eager_ms, message):
    results = [Result("unet-2d", "eager", eager_ms), Result("unet-2d", "plain", reason="needs a GPU")]
    monkeypatch.setattr(suite, "run_benchmark", lambda *_: results)
    assert main(["bench", "--quick", "--json", f"{tmp_path}/out.json", "--chart", f"{tmp_path}/out.svg"]) == 1
    assert message in capsys.readouterr().err
    assert "needs a GPU" in (tmp_path / "out.json").read_text() and not (tmp_path / "out.svg").exists()


@pytest.mark.parametrize("name", SEEDED)
def test_each_workload_computes_something(name):
    work = make_workload(name, Setting(DEVICE, quick=True))
    with torch.no_grad(), torch.autocast("cuda", enabled=DEVICE.type == "cuda"):
        outputs = torch.utils._pytree.tree_leaves(work.network(**work.inputs))
    assert all(output.isfinite().all() and output.std() > 0 for output in outputs)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--work unet-65", "'unet-64'"),
        ("--quick --work vit-l-trained", "--quick"),
        ("--chart out.txt", ".svg"),
        ("--chart out.svg --runner plain", "eager"),
        ("--profile --runner plain", "monai_trt"),
        ("--quick --volumes 64x64", "512x512x768"),
        ("--quick --volumes 7", "--volumes: "),
        ("--quick --volumes 63", "Try 64x64x64"),
    ],
)
def test_bad_flags(capsys, flags, message):
    assert main(["bench", *flags.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("name", "last"), [("vit-l-trained", "head.bias"), ("convnext-trained", "head.fc.bias")])
def test_each_weight_has_a_name_in_its_checkpoint(name, last):
    with torch.device("meta"):
        ours, theirs = list(CHECKPOINTS[name].network().state_dict()), CHECKPOINTS[name].names
    assert len(set(theirs)) == len(ours) and theirs[-1] == last
    assert [each.endswith(".bias") for each in theirs] == [each.endswith(".bias") for each in ours]


def test_weights_that_cannot_be_downloaded_are_named_before_anything_is_measured(monkeypatch, capsys):
    def refuse(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    assert main(["bench", "--work", "segresnet", "convnext-trained"]) != 0
    assert "timm/convnext_base.fb_in22k_ft_in1k" in capsys.readouterr().err
