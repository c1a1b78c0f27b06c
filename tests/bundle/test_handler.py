import logging

import pytest
import torch
from ignite.engine import Engine

from monai_trt import TrtHandler, status
from tests.bundle.conftest import SEGMENTATION


@pytest.mark.parametrize(("target", "position"), [("monai_trt.TrtHandler", 0), ("TrtHandler", 1)])
def test_it_runs_the_checkpoints_weights_before_or_after_the_loader(bundle, target, position):
    handlers = ["@loader"]
    options = {"dynamic_batchsize": [1, 4, 4]}
    handlers.insert(position, {"_target_": target, "model": "@network", "base_path": "@checkpoint", "args": options})
    bundle.write(SEGMENTATION, {"handlers": handlers})
    result = bundle.run_and_compare()
    assert result.table == {"network": ("engine", 1, 0, 4, 0)}
    assert "model.pt: Exporting Convolution" in result.err


def test_it_hooks_when_the_engine_starts_and_writes_to_its_logger(tmp_path, caplog):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    engine = Engine(lambda *_: None)
    engine.logger = logging.getLogger("an evaluator")
    TrtHandler(model, tmp_path / "model", {"method": "torch_trt"}, submodule="1").attach(engine)
    assert status(model) == []

    with caplog.at_level(logging.INFO, engine.logger.name):
        engine.run([0])
    assert [(record.name, record.state) for record in status(model)] == [("1", "pending")]
    assert [record.name for record in caplog.records if "torch_trt" in record.message] == ["an evaluator"]


def test_a_wrong_option_is_refused_at_once():
    with pytest.raises(ValueError, match="nearest is 'precision'"):
        TrtHandler(torch.nn.Linear(2, 2), "model", {"precison": "fp16"})
