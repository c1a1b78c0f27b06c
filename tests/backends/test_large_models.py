import zipfile

import torch

from monai_trt import release
from monai_trt.graph import onnx_file
from tests.helpers import BACKEND, check, rand, record


def test_weights_past_the_limit_travel_in_files(hook, monkeypatch):
    monkeypatch.setattr(onnx_file, "MAX_INLINE_BYTES", 1000)
    model = hook(torch.nn.Linear(64, 64))
    for _ in range(2):
        check(model, rand(2, 64))
        release(model)
    assert record(model).loads == 1 and zipfile.is_zipfile(record(model).plans[0]) == (BACKEND == "onnxruntime")
