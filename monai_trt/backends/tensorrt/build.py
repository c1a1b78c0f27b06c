"""Builds a serialised engine from an ONNX model, and shows the progress. TensorRT-RTX does this without a GPU."""

import inspect
import os
import tempfile
import traceback
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import onnx_ir as ir
import torch
from polygraphy.backend import trt as polygraphy
from polygraphy.backend.trt.util import fail_unavailable
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from monai_trt.backends.tensorrt.library import IS_RTX, LOG, require_start, trt
from monai_trt.backends.tensorrt.limits import check_convolution_sizes
from monai_trt.backends.tensorrt.workarounds import with_safe_optima
from monai_trt.cache import memos
from monai_trt.errors import BuildError, unknown
from monai_trt.graph import onnx_file
from monai_trt.graph.full_precision import emulate_fp32
from monai_trt.kernels.partition.layout import is_channels_last, with_transposed_edges
from monai_trt.options import Profile
from monai_trt.process import interrupts
from monai_trt.process.patches import do_nothing, patched
from monai_trt.process.silence import silence_this_thread, silenced
from monai_trt.reporting import Log
from monai_trt.runtime.cuda.device import on_device
from monai_trt.runtime.cuda.graphs.exclusion import no_capture

# What a strongly typed network has no use for: its precision is in the graph, and its profiles are options of ours.
_SUPERSEDED = {
    "tf32",
    "fp16",
    "bf16",
    "fp8",
    "int8",
    "calibrator",
    "quantization_flags",
    "precision_constraints",
    "profiles",
}
# These make plans that need a refit or host code to load. Ours are rebuilt for new weights and versions instead.
_SUPERSEDED |= {"strip_plan", "refittable", "version_compatible", "exclude_lean_runtime"}
_MOST_THREADS = 16


@contextmanager
def building() -> Iterator[None]:
    """A context around any number of builds, which silences polygraphy and puts off captures of CUDA graphs."""
    with no_capture(), silenced(), patched(G_LOGGER, "log", do_nothing):  # polygraphy calls what RTX has deprecated
        require_start(trt.Builder)
        yield


def build_engine(
    model: ir.Model, precision: str, profiles: tuple[Profile, ...], build_args: dict[str, Any], log: Log
) -> bytes:
    """Returns one serialised engine. Raises BuildError with TensorRT's log."""
    if not IS_RTX:
        check_convolution_sizes(model, profiles)
    else:
        profiles = with_safe_optima(model.graph, profiles)
        if precision == "fp32" and (not torch.cuda.is_available() or torch.cuda.is_tf32_supported()):
            emulate_fp32(model)
    try:
        return _serialised(model, precision, profiles, build_args, log)
    except BuildError as error:
        if not any(map(is_channels_last, (*model.graph.inputs, *model.graph.outputs))):
            raise
        log.info(f"Trying a step again with its images transposed in the graph, which costs copies. {error}")
    return _serialised(with_transposed_edges(model), precision, profiles, build_args, log)


def _serialised(
    model: ir.Model, precision: str, profiles: tuple[Profile, ...], build_args: dict[str, Any], log: Log
) -> bytes:
    LOG.clear()
    try:
        with tempfile.TemporaryDirectory() as folder, monitor(log) as progress:
            builder, network, parser = _parse(model, folder)
            _set_formats(network, model.graph)
            settings = {"progress_monitor": progress, **_usable(build_args, builder, log)}
            if IS_RTX and torch.cuda.is_available() and "compute_capabilities" not in settings:
                settings.setdefault(
                    "use_gpu", True
                )  # a portable plan lacks some kernels on GPUs that RTX does not list
            create_config = _config_class()(profiles=[_profile(item) for item in profiles or ({},)], **settings)
            config = create_config(builder, network)
            (config.clear_flag if precision == "fp32" else config.set_flag)(trt.BuilderFlag.TF32)
            if profiles and not IS_RTX and "preview_features" not in settings:
                # Otherwise a call of any shape takes the scratch memory of the largest.
                config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
            with nullcontext() if IS_RTX or "load_timing_cache" in settings else _with_timing_cache(config):
                return bytes(polygraphy.engine_bytes_from_network((builder, network, parser), config))
    except PolygraphyException as error:
        raise BuildError(f"TensorRT could not build the graph: {error}.{LOG.take()}") from None


@contextmanager
def _with_timing_cache(config: Any) -> Iterator[None]:
    """The times of classic TensorRT's tactics hold for any weights, and taking them is most of its build."""
    file = memos.memo_file("timings", [trt.__version__, torch.cuda.get_device_name()])
    if (cache := config.create_timing_cache(memos.read(file) or b"")) is not None:
        config.set_timing_cache(cache, ignore_mismatch=False)  # which only refuses one of another driver
    yield
    if (cache := config.get_timing_cache()) is not None:
        memos.write(file, bytes(cache.serialize()))


def _parse(model: ir.Model, folder: str) -> tuple[Any, Any, Any]:
    if onnx_file.fits_inline(model):
        parsed = polygraphy.network_from_onnx_bytes(onnx_file.to_bytes(model), strongly_typed=True)
    else:
        parsed = polygraphy.network_from_onnx_path(str(onnx_file.to_files(model, folder)), strongly_typed=True)
    # Without leave to decompose it, attention fails to build wherever no fused kernel fits.
    return polygraphy.set_decomposable_attentions(parsed) if hasattr(trt, "IAttention") else parsed


def _set_formats(network: Any, graph: ir.Graph) -> None:
    marked = {value.name for value in (*graph.inputs, *graph.outputs) if is_channels_last(value)}
    tensors = [*map(network.get_input, range(network.num_inputs)), *map(network.get_output, range(network.num_outputs))]
    for tensor in (tensor for tensor in tensors if tensor.name in marked):
        tensor.allowed_formats = 1 << int(trt.TensorFormat.DHWC8 if len(tensor.shape) == 5 else trt.TensorFormat.HWC8)


def _profile(profile: Profile) -> Any:
    result = polygraphy.Profile()
    for name, corners in profile.items():
        result.add(name, *map(tuple, corners))
    return result


def _config_class() -> Any:
    if IS_RTX:
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

        return CreateConfigRTX
    return polygraphy.CreateConfig


def _keywords(config_class: Any) -> set[str]:
    return {name for base in config_class.__mro__ for name in inspect.signature(base.__init__).parameters} - {
        "self",
        "args",
        "kwargs",
    }


def _usable(build_args: dict[str, Any], builder: Any, log: Log) -> dict[str, Any]:
    """The `build_args` that this TensorRT still has. Each is tried on an empty config."""
    usable = {}
    known = _keywords(polygraphy.CreateConfig) | _keywords(_config_class())
    for key, value in build_args.items():
        if key not in known:
            raise unknown("key of build_args", key, known)
        dropped = key in _SUPERSEDED or key not in _keywords(_config_class())
        try:
            if not dropped:
                _config_class()(**{key: value})(builder, None)
        except PolygraphyException as error:
            dropped = any(
                frame.f_code is fail_unavailable.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)
            )
        except (TypeError, ValueError, AttributeError) as error:
            raise BuildError(f"build_args {key!r} cannot be {value!r}: {error}") from None
        if dropped:
            log.info(f"build_args {key!r} ignored: our plans for {trt.__name__} {trt.__version__} have no use for it.")
        else:
            usable[key] = value
    return usable


class _Monitor(trt.IProgressMonitor):
    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log = log
        self._totals: dict[str, int] = {}
        self.interruption: BaseException | None = None

    def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
        self._totals[phase] = steps

    def phase_finish(self, phase: str) -> None:
        self._totals.pop(phase, None)

    def step_complete(self, phase: str, step: int) -> bool:
        try:
            interrupts.deliver()
            if phase in list(self._totals)[:2]:  # deeper phases flicker by
                self._log.progress(phase, step + 1, self._totals[phase])
        except (KeyboardInterrupt, SystemExit) as error:  # it cannot pass through TensorRT, but False stops the build
            self.interruption = error
        return self.interruption is None


@contextmanager
def monitor(log: Log) -> Iterator[_Monitor]:
    """Reports a build's progress to the log.

    Ctrl-C waits for a step to end. In any other call that TensorRT makes to Python, it would be lost.
    """
    with interrupts.deferred():
        progress = _Monitor(log)
        try:
            yield progress
        finally:
            if progress.interruption:
                raise progress.interruption from None


@contextmanager
def workers(device: torch.device) -> Iterator[Executor]:
    """Gives threads that compile, build and load on `device`. After an error, only begun jobs are waited for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = ThreadPoolExecutor(min(cores, _MOST_THREADS), initializer=_start, initargs=(device,))
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)


def _start(device: torch.device) -> None:
    silence_this_thread()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        with on_device(device):
            pass
