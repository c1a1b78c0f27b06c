"""`save`: one call of a hooked module as a file that other programs run."""

import io
import tempfile
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from monai_trt.backends import Backend, choose_backend
from monai_trt.backends.onnxruntime import OnnxRuntime
from monai_trt.builder.builder import Builder
from monai_trt.builder.loader import Loader
from monai_trt.builder.reference import EagerReference
from monai_trt.builder.verify import is_nonconstant
from monai_trt.call import tree
from monai_trt.call.ranges import check_range
from monai_trt.call.signature import Call, device_of, read_call, read_signature
from monai_trt.errors import BuildError, CacheError, ExportError, NeedsPyTorch, OptionError, RunError, VerifyError
from monai_trt.export.probe import Probe
from monai_trt.guards.eligibility import require_inference, require_plain_inputs
from monai_trt.guards.recorder import Recorder
from monai_trt.guards.snapshot import Changed, Inventory
from monai_trt.model.eager import bypass_hooks
from monai_trt.options import Options
from monai_trt.plan.interface import regrouped
from monai_trt.process.exclusive import exclusive
from monai_trt.process.progress import shown
from monai_trt.runtime.runner import Runner, scales_of
from monai_trt.shipping.coverage import most_general, require_whole_range
from monai_trt.torch_internals import FORWARD_HOOKS


def save_call(loader: Loader, path: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Builds and verifies one call, and writes it as the `.onnx` or `.engine` file that the suffix names."""
    if path.suffix not in (".onnx", ".engine"):
        raise OptionError(f"{path.name!r} has an unknown suffix. Name a file that ends in .onnx or .engine.")
    try:
        with shown(loader.log) as progress, torch.no_grad(), exclusive(), bypass_hooks():
            loader.log.progress(f"Exporting {type(loader.module).__name__}")
            runner = _built(loader, _call(loader, args, kwargs), path)
            progress.ready(None, runner.plan.manifest.error)
    except NeedsPyTorch as cause:
        raise ExportError(f"{type(loader.module).__name__} cannot be saved. {cause}") from None
    except Changed:
        raise ExportError("The model changed while it was saved. Leave it alone, and save it again.") from None
    assert isinstance(runner.plan.data, bytes)
    _write(runner.plan.data, path)


def _call(loader: Loader, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    module = loader.module
    require_inference(module)
    if any(getattr(module, hooks) for hooks in FORWARD_HOOKS):
        loader.log.warning("The file holds forward() alone, without the forward hooks on the module itself.")
    training = tuple(each.training for each in module.modules())
    call = read_call(read_signature(loader.forward), args, kwargs, device_of(module), training * any(training))
    require_plain_inputs(call.leaves)
    check_range(call, loader.options, ())
    call = most_general(call, loader.options, module)
    return call if is_nonconstant(call, scales_of(call)) else _with_noise(call, loader)


def _with_noise(call: Call, loader: Loader) -> Call:
    """Nothing compares a file with PyTorch later, and a constant image says little about it."""
    assert call.lead is not None
    if not (image := call.given[call.lead]).is_floating_point():
        loader.log.warning("The file is verified on a constant input only. Save it with a real one.")
        return call
    noise = torch.randn(image.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(image)
    noisy = image + noise * (image.abs() / 8).clamp(min=1)
    return call.with_leaves([noisy if index == call.lead else leaf for index, leaf in enumerate(call.given)])


def _built(loader: Loader, call: Call, path: Path) -> Runner:
    if path.suffix == ".engine":
        return _verified(loader, call, _tensorrt(loader, call))
    # The plain graph suits other runtimes better. But some faults of ONNX Runtime show only at certain image sizes.
    if not any(low[1:] != high[1:] for box in loader.options.input_profiles for low, _, high in box.values()):
        with suppress(BuildError, RunError, VerifyError):
            return _verified(loader, call, OnnxRuntime(fixes=False, weights_file=_weights_file(path).name))
    return _verified(loader, call, OnnxRuntime(weights_file=_weights_file(path).name))


def _tensorrt(loader: Loader, call: Call) -> Backend:
    if call.spec.device.type != "cuda":
        raise BuildError("An .engine is built and verified on a GPU. Move the model to CUDA, or save an .onnx file.")
    backend = choose_backend("tensorrt", call.spec.device, kernels="none")
    if "tensorrt_rtx" in backend.environment():
        loader.log.warn_once(
            "Only TensorRT-RTX loads this engine. trtexec and Triton Inference Server need classic TensorRT's."
        )
    return backend


def _verified(loader: Loader, call: Call, backend: Backend) -> Runner:
    options = replace(loader.options, hoist=(), use_cuda_graph=False, is_part=False)
    replica = Inventory(loader.module).frozen_replica()
    eager = EagerReference(
        replica, loader.forward, loader.module, backend.precision(options.precision), options.tolerance
    )
    builder = Builder(replica, loader.module, eager, options, backend, loader.log, is_for_a_file=True)
    probed = _for_a_file(builder.probe(call, Recorder(loader.module)), call, options)
    runner, candidate = builder.build(call, lambda: probed, None, eager.run(call, probed), None)
    if foreign := sorted({node.op_type for node in candidate.model.graph.all_nodes() if node.domain}):
        raise ExportError(f"A standard file cannot hold {', '.join(foreign)}. Ship the plan, and run it with load().")
    if runner.plan.manifest.error is None:
        raise VerifyError("The file misses PyTorch on this constant input. Save it with a real one.")
    require_whole_range(runner, call, options, eager, loader.log)
    return runner


def _for_a_file(probe: Probe, call: Call, options: Options) -> Probe:
    """Names the probe's outputs after `output_names`, and leaves out the values behind labels."""
    outputs = list(probe.outputs)
    for path, position in tree.paths(regrouped(probe.returns, options)) if options.output_names else ():
        name = "_".join(path)
        while name in (*call.aliases, *(output.name for output in outputs if output is not outputs[position])):
            name += "_"
        outputs[position] = replace(outputs[position], name=name)
    return replace(probe, outputs=tuple(outputs), decisions=())


def _weights_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _write(data: bytes, path: Path) -> None:
    """Whole or not at all. A graph past 2 GB comes zipped with its weights."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
            partial, weights = Path(folder, "model.onnx"), _weights_file(path)
            if data.startswith(b"PK"):
                zipfile.ZipFile(io.BytesIO(data)).extractall(folder)
                Path(folder, weights.name).replace(weights)
            else:
                partial.write_bytes(data)
            partial.replace(path)
    except (OSError, ValueError) as error:
        raise CacheError(f"{path} cannot be written: {error}. Choose a path in a writable folder.") from None
