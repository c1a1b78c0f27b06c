"""ONNX Runtime, in fp32 on the CPU. A plan is the ONNX model, or a zip of it and its weights if it is large."""

import ctypes
import io
import json
import tempfile
import weakref
import zipfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort
import torch

from monai_trt.errors import BuildError, RunError
from monai_trt.graph import onnx_file
from monai_trt.graph.onnxruntime_fixes import with_fixes
from monai_trt.graph.rewrites import PLAIN
from monai_trt.options import Profile
from monai_trt.plan.target import SAFE_OPSET, Target
from monai_trt.process.exclusive import released
from monai_trt.process.forks import after_fork
from monai_trt.reporting import Log

# These would turn a norm that is spelled out into one of the kernels that lose digits.
_LOSSY_FUSIONS = ["LayerNormFusion", "LayerNormFusionL1", "LayerNormFusionL2", "SimplifiedLayerNormFusion"]
_sessions: weakref.WeakSet[ort.InferenceSession] = weakref.WeakSet()


@after_fork
def _keep_for_ever() -> None:
    """A session's end waits for its threads, which a forked child does not have."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


class OnnxRuntime:
    """The `Backend` for a CPU. Without `fixes`, a plan is the graph as it was given."""

    name = "onnxruntime"

    def __init__(self, fixes: bool = True, weights_file: str = "weights") -> None:
        self._fixes, self._weights_file = fixes, weights_file

    def precision(self, wanted: str) -> str:
        return "fp32"

    def target(self, precision: str) -> Target:
        return Target(SAFE_OPSET, PLAIN)  # its Attention, of opset 23, cannot broadcast a padding mask

    def environment(self) -> dict[str, str]:
        return {"onnxruntime": ort.__version__}

    def preparing(self, precision: str | None, elements: int) -> nullcontext[None]:
        return nullcontext()

    def build(
        self, model: ir.Model, precision: str, profiles: tuple[Profile, ...], build_args: dict[str, Any], log: Log
    ) -> bytes:
        if self._fixes:  # here, since a failed engine is tried again without its target's rewrites
            model = with_fixes(model)
        if onnx_file.fits_inline(model):
            return onnx_file.to_bytes(model)
        plan = io.BytesIO()
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(plan, "w") as archive:
            for file in onnx_file.to_files(model, folder, self._weights_file).parent.iterdir():
                archive.write(file, file.name)
        return plan.getvalue()

    @released()
    def load(self, plan: bytes, runtime_cache: bytes | None, cuda_graph: bool) -> "Session":
        if not plan.startswith(b"PK"):
            return Session(plan)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            zipfile.ZipFile(io.BytesIO(plan)).extractall(folder)
            return Session(Path(folder, "model.onnx"))


class Session:
    """The `Engine` of an ONNX model. With `trace`, it writes a profile there."""

    def __init__(self, model: bytes | Path, trace: Path | None = None) -> None:
        self._model = model
        options = ort.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = trace is not None, str(trace)
        options.log_severity_level = 4  # failures arrive as exceptions
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # torch needs the cores between calls
        try:
            self._session = ort.InferenceSession(
                model, options, providers=["CPUExecutionProvider"], disabled_optimizers=_LOSSY_FUSIONS
            )
        except Exception as error:
            raise BuildError(f"ONNX Runtime rejected the graph: {error}") from error
        _sessions.add(self._session)
        self._inputs = [value.name for value in self._session.get_inputs()]
        self._outputs = [value.name for value in self._session.get_outputs()]

    def __call__(self, inputs: dict[str, torch.Tensor], profile: int) -> dict[str, torch.Tensor]:
        try:
            arrays = self._session.run(self._outputs, {name: inputs[name].numpy(force=True) for name in self._inputs})
        except Exception as error:
            raise RunError(f"ONNX Runtime failed: {error}") from error
        return {name: torch.from_numpy(array) for name, array in zip(self._outputs, arrays, strict=True)}

    def layer_times(self, inputs: dict[str, torch.Tensor], profile: int) -> list[tuple[str, float]]:
        with tempfile.TemporaryDirectory() as folder:
            traced = Session(self._model, Path(folder, "trace"))
            for _ in range(2):  # the first run allocates
                traced(inputs, profile)
            events = json.loads(Path(traced._session.end_profiling()).read_text())
        nodes = [(event["name"], event["dur"] / 1000) for event in events if event["cat"] == "Node"]
        return [(name.removesuffix("_kernel_time"), ms) for name, ms in nodes[len(nodes) // 2 :]]

    def new_runtime_cache(self) -> None:
        return None
