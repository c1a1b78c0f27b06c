import json

import pytest
import torch

from monai_trt.bench.workloads import WORKLOADS, Setting, make_work
from monai_trt.cli import main
from tests.helpers import DEVICE


def test_a_quick_run(tmp_path, capsys):
    runners = ["eager", "monai_trt", "plain", "onnxruntime"]
    assert main(["bench", "--quick", "--work", "unet-2d", "--runner", *runners, "--json", f"{tmp_path}/out.json"]) == 0
    results = {result["runner"]: result for result in json.loads((tmp_path / "out.json").read_text())["results"]}
    absent = results.pop("onnxruntime" if DEVICE.type == "cuda" else "plain")
    assert absent["ms"] is None and absent["reason"] in capsys.readouterr().out
    assert len(results) == 3 and all(result["ms"] > 0 and result["error"] < 2e-2 for result in results.values())
    assert results["monai_trt"]["error"] > 0 and results["monai_trt"]["warm_s"] > 0


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_computes_something(name):
    work = make_work(name, Setting(DEVICE, quick=True))
    with torch.no_grad(), torch.autocast("cuda", enabled=DEVICE.type == "cuda"):
        outputs = torch.utils._pytree.tree_leaves(work.network(**work.inputs))
    assert all(output.isfinite().all() and output.std() > 0 for output in outputs)


def test_an_unknown_workload(capsys):
    assert main(["bench", "--work", "unet-65"]) == 1
    assert "'unet-64'" in capsys.readouterr().err
