import json
import logging
import sys
from dataclasses import dataclass
from pathlib import Path

import monai
import pytest
import torch
from monai.bundle import ConfigParser

from monai_trt.cli import main

SEGMENTATION = {
    "imports": ["$import tests.bundle.parts as parts"],
    "bundle_root": ".",
    "output_dir": "output",
    "checkpoint": "$@bundle_root + '/model.pt'",
    "sw_batch_size": 4,
    "network_def": {"_target_": "Convolution", "spatial_dims": 2, "in_channels": 1, "out_channels": 2, "norm": "batch"},
    "network": "$@network_def.to('cpu')",
    "images": "$[{'image': monai.data.MetaTensor(image)} for image in torch.arange(768.0).sin().view(2, 1, 24, 16)]",
    "dataloader": {"_target_": "DataLoader", "dataset": "@images"},
    # Six windows: a batch of four, then one of two.
    "inferer": {"_target_": "SlidingWindowInferer", "roi_size": 8, "sw_batch_size": "@sw_batch_size", "overlap": 0},
    "loader": {"_target_": "CheckpointLoader", "load_path": "@checkpoint", "load_dict": {"model": "@network"}},
    "handlers": ["@loader"],
    "evaluator": {
        "_target_": "SupervisedEvaluator",
        "device": "cpu",
        "val_data_loader": "@dataloader",
        "network": "@network",
        "inferer": "@inferer",
        "postprocessing": "$parts.Save(@output_dir)",
        "val_handlers": "@handlers",
    },
    "run": ["$@evaluator.run()"],
}

DIFFUSION = {
    "imports": ["$import tests.bundle.parts as parts"],
    "output_dir": "output",
    "autoencoder_def": {
        "_target_": "AutoencoderKL",
        **{"spatial_dims": 2, "latent_channels": 2, "channels": [4], "num_res_blocks": 1, "norm_num_groups": 2},
        **{"attention_levels": [False], "with_encoder_nonlocal_attn": False, "with_decoder_nonlocal_attn": False},
    },
    "network_def": "$parts.Denoiser()",
    "autoencoder": "@autoencoder_def",
    "diffusion": "@network_def",
    "noise": "$torch.randn(1, 2, 8, 8)",
    "initialize": ["$torch.manual_seed(0)"],
    "run": ["$parts.sample(@noise, @diffusion, @autoencoder, @output_dir)"],
}

FROM_MONAI = {"+imports": ["$from monai.networks import trt_compile"]}


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def table(self):
        """Module -> (state, plans built, plans loaded, engine calls, PyTorch calls)."""
        rows = [line.split() for line in self.out.partition("PyTorch calls  error  ")[2].splitlines()]
        states = ("engine", "fallback", "pending")
        return {row[0]: (row[1], *map(int, row[4:8])) for row in rows if len(row) == 10 and row[1] in states}

    @property
    def error(self):
        assert self.code == 1 and "Traceback" not in self.err
        return self.err.partition("monai-trt: error: ")[2]


class Bundle:
    """A bundle in the current folder, and the command line in this process."""

    def __init__(self, capsys):
        self._capsys = capsys
        Path("configs").mkdir()

    def write(self, config, overlay=None):
        """Also saves a checkpoint, whose weights are not those that a run starts with."""
        self.files = ["configs/inference.json", "configs/inference_trt.json"][: 1 if overlay is None else 2]
        for file, content in zip(self.files, (config, overlay), strict=False):
            Path(file).write_text(json.dumps(content))
        torch.save(
            ConfigParser(json.loads(json.dumps(config))).get_parsed_content("network_def").state_dict(), "model.pt"
        )

    def cli(self, *argv):
        self._capsys.readouterr()
        code = main([str(item) for item in argv])
        return Result(code, *self._capsys.readouterr())

    def run(self, *flags, command="run"):
        return self.cli(command, "--config_file", self.files, *flags)

    def run_and_compare(self, *flags):
        """Runs it with its overlay, and expects what MONAI predicts without."""
        monai.bundle.run(config_file=self.files[0], output_dir="eager")
        result = self.run(*flags)
        assert result.code == 0, result.err
        expected = predictions("eager")
        assert expected
        torch.testing.assert_close(predictions("output"), expected, rtol=1e-4, atol=1e-5)
        return result


def predictions(folder):
    return [torch.load(file, weights_only=False) for file in sorted(Path(folder).glob("*.pt"))]


@pytest.fixture
def bundle(tmp_path, monkeypatch, capsys):
    """Undoes what running a bundle does to the process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(logging.root, "handlers", list(logging.root.handlers))
    for module in (monai.networks, monai.networks.trt_compiler, monai.handlers, monai.handlers.trt_handler):
        for name in {"trt_compile", "TrtHandler"} & vars(module).keys():
            monkeypatch.setattr(module, name, getattr(module, name))
    level = logging.root.level
    yield Bundle(capsys)
    logging.root.setLevel(level)
    monai.utils.set_determinism(None)
