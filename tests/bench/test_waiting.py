import json
import os

import pytest
import torch
from torch import nn

from monai_trt.bench import waiting
from monai_trt.bench.workloads import Setting, Workload, make_workload
from monai_trt.cli import main
from tests.helpers import DEVICE, Net
from tests.maisi.tiny import write_config


@pytest.fixture
def here(monkeypatch):
    """Runs each job in this process, and gives the cache folders that each found."""

    def in_turns(jobs, _):
        folders.append([os.environ[name] for name in ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")])
        assert not any(map(os.path.exists, folders[-1]))
        return [list(job())[1] for job in jobs]

    folders = []
    monkeypatch.setattr(waiting, "in_turns", in_turns)
    return folders


def test_first_calls_and_sizes(here, tmp_path, capsys, monkeypatch):
    def tiny(name, setting):
        network = Net(lambda self, x: self.convolution(x))
        network.convolution = nn.Conv3d(1, 2, 3)
        return Workload(network.to(DEVICE).eval(), {"x": setting.volume(1, 1, 8)})

    monkeypatch.setattr(waiting, "make_workload", tiny)
    monkeypatch.setattr("monai_trt.bench.measure._SECONDS", 0.01)
    before, flags = dict(os.environ), "--quick --first-calls vnet resnet --sizes segresnet --json"
    assert main(["bench", *flags.split(), f"{tmp_path}/out.json"]) == 0
    printed, results = capsys.readouterr().out, json.loads((tmp_path / "out.json").read_text())
    first, second = (result["seconds"] for result in results["first_calls"])
    assert f"takes {(first * second) ** 0.5:.1f} s, as a geometric mean" in printed
    (sizes,) = results["sizes"]
    assert sizes["scans"] == 4 and 2 <= sizes["builds"] <= 4 and len(sizes["warm"]) == 2
    assert all(f" {call['ms'] / call['own_ms']:.2f} " in printed for call in sizes["warm"])
    assert len({folder for folders in here for folder in folders}) == 9
    assert all(os.environ.get(name) == before.get(name) for name in waiting.caches_in(tmp_path))


def test_the_first_volume(here, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Setting, "maisi", write_config(tmp_path / "tiny.json"))
    assert main(["bench", "--quick", "--first-calls", "volume"]) == 0
    assert "| volume " in (printed := capsys.readouterr().out) and "mean" not in printed


def test_a_network_that_ran_in_pytorch_has_no_time(here, capsys, monkeypatch):
    work = Workload(Net().to(DEVICE), {"x": Setting(DEVICE, True).noise(2, 4).requires_grad_()})
    work.network.linear.register_forward_hook(lambda *_: None)
    monkeypatch.setattr(waiting, "make_workload", lambda *_: work)
    assert main(["bench", "--quick", "--first-calls", "vnet"]) == 1
    assert "vnet: RuntimeError: not all calls ran in engines" in capsys.readouterr().out


@pytest.mark.parametrize("name", waiting.LENGTHS)
def test_each_network_takes_its_lengths(name):
    work = make_workload(name, Setting(torch.device("meta"), quick=True))
    for lengths in waiting.LENGTHS[name]:
        assert len(lengths) ** 3 >= 20
        assert work.network(work.inputs["x"].new_empty(1, 1, lengths[0], lengths[1], lengths[-1])).is_meta


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--sizes vnet", "'densenet'"), ("--first-calls unet", "'volume'"), ("--sizes --baseline 0", "not --baseline")],
)
def test_bad_flags(capsys, flags, message):
    assert main(["bench", *flags.split()]) == 1
    assert message in capsys.readouterr().err
