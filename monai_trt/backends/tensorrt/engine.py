"""A loaded plan, run on torch's memory and in order with torch's current stream."""

import logging
import threading
from functools import cache
from typing import Any

import torch

from ...errors import RunError, ShapeError
from .cuda_graph import Replay
from .device import on_device
from .library import IS_RTX, LOG, trt

_ALIGNMENT = 256
_DTYPES = {
    trt.float32: torch.float32,
    trt.float16: torch.float16,
    trt.bfloat16: torch.bfloat16,
    trt.int64: torch.int64,
    trt.int32: torch.int32,
    trt.int8: torch.int8,
    trt.uint8: torch.uint8,
    trt.bool: torch.bool,
}
_lock = threading.Lock()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """TensorRT synchronises the default stream, and a context must never run on two streams at once."""
    return torch.cuda.Stream(device)


def _checked(result: Any, action: str) -> Any:
    """TensorRT reports failure by returning False or None."""
    if result is None or result is False:
        raise RunError(f"TensorRT could not {action}.{LOG.take()}")
    return result


class _Profiler(trt.IProfiler):
    def __init__(self) -> None:
        super().__init__()
        self.times: list[tuple[str, float]] = []

    def report_layer_time(self, name: str, ms: float) -> None:
        self.times.append((name, ms))


class TrtEngine:
    def __init__(self, plan: bytes, kernels: bytes | None, device: torch.device, cuda_graph: bool) -> None:
        self._device = device
        with _lock:
            self._stream = _stream(device)
        free, _ = torch.cuda.mem_get_info()
        if free < 2 * len(plan) + 2**30:  # TensorRT allocates the weights itself
            torch.cuda.empty_cache()
        LOG.take()
        trt.init_libnvinfer_plugins(LOG, "")
        self._runtime = trt.Runtime(LOG)
        self._engine = engine = _checked(self._runtime.deserialize_cuda_engine(plan), "load the plan")
        self._kernels: Any = None
        self._context = _checked(self._create_context(kernels), "create an execution context")

        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._dtypes = {name: _DTYPES[engine.get_tensor_dtype(name)] for name in names}
        self.inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self._outputs = [name for name in names if name not in self.inputs]
        if on_host := [name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST]:
            raise RunError(f"The values of {on_host} set a shape inside the engine. Pass them as Python ints.")

        self._setting: tuple[int, list[torch.Size]] | None = None
        self._output_shapes: list[tuple[int, ...]] = []
        self._scratch_bytes = 0
        self._settings_seen: set[Any] = set()
        self._settings_saved = 1 if kernels else 0
        self._cuda_graph = cuda_graph
        self._replay: Replay | None = None

    def _create_context(self, kernels: bytes | None) -> Any:
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not IS_RTX:
            return self._engine.create_execution_context(strategy)
        self._config = config = _checked(self._engine.create_runtime_config(), "create a runtime config")
        config.set_execution_context_allocation_strategy(strategy)
        # The default runs slow kernels for a new shape while it compiles, and a CUDA graph would keep those.
        config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self._kernels = _checked(config.create_runtime_cache(), "create a kernel cache")
        self._kernels_fit = bool(kernels and self._kernels.deserialize(kernels))  # not after a change of driver
        _checked(config.set_runtime_cache(self._kernels), "use the kernel cache")
        return self._engine.create_execution_context(config)

    def new_kernels(self) -> bytes | None:
        if self._kernels is None or (self._kernels_fit and len(self._settings_seen) <= self._settings_saved):
            return None
        self._kernels_fit, self._settings_saved = True, len(self._settings_seen)
        with on_device(self._device):
            serialized = self._kernels.serialize()
        return None if serialized is None else bytes(serialized)

    def __call__(self, inputs: dict[str, torch.Tensor], profile: int) -> dict[str, torch.Tensor]:
        with on_device(self._device):
            feeds = [_bindable(inputs[name], self._dtypes[name]) for name in self.inputs]
            if (setting := (profile, [feed.shape for feed in feeds])) != self._setting:
                self._configure(*setting)
            if self._cuda_graph and not torch.cuda.is_current_stream_capturing():
                outputs = self._run_graph(feeds)
            else:
                # Scratch goes back to torch's allocator when the call returns, so all engines share it.
                outputs = self._new_outputs()
                self._run([*feeds, *outputs], self._allocate((self._scratch_bytes,), torch.uint8))
        return dict(zip(self._outputs, outputs, strict=True))

    def layer_times(self, inputs: dict[str, torch.Tensor], profile: int) -> list[tuple[str, float]]:
        self._context.profiler = self._profiler = _Profiler()
        self._cuda_graph = False  # a replay is not profiled
        self(inputs, profile)
        return self._profiler.times

    def _configure(self, profile: int, shapes: list[torch.Size]) -> None:
        context = self._context
        self._setting = None
        if self._replay is not None:  # a graph holds the context's old shapes
            self._stream.synchronize()
            self._replay = None
        if profile != context.active_optimization_profile:
            try:
                changed = context.set_optimization_profile_async(profile, self._stream.cuda_stream)
            except RuntimeError:  # this one raises instead
                changed = False
            _checked(changed, "change profile")
        for name, shape in zip(self.inputs, shapes, strict=True):
            if not context.set_input_shape(name, tuple(shape)):
                raise ShapeError(f"TensorRT rejects shape {tuple(shape)} for input {name!r}.{LOG.take()}")
        self._output_shapes = [_dimensions(context.get_tensor_shape(name), name) for name in self._outputs]
        LOG.take()
        self._scratch_bytes = context.update_device_memory_size_for_shapes()
        if not self._scratch_bytes and (errors := LOG.take()):  # 0 is both a size and the sign of failure
            raise RunError(f"TensorRT could not size its scratch memory.{errors}")
        self._setting = profile, shapes
        self._settings_seen.add((profile, *shapes))

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def _new_outputs(self) -> list[torch.Tensor]:
        return [
            self._allocate(shape, self._dtypes[name])
            for name, shape in zip(self._outputs, self._output_shapes, strict=True)
        ]

    def _run(self, tensors: list[torch.Tensor], scratch: torch.Tensor) -> None:
        for name, tensor in zip((*self.inputs, *self._outputs), tensors, strict=True):
            # TensorRT wants an address even for an empty tensor.
            address = tensor.data_ptr() or _placeholder(self._device).data_ptr()
            _checked(self._context.set_tensor_address(name, address), "bind a tensor")
        self._context.set_device_memory(scratch.data_ptr(), scratch.numel())
        self._in_order(lambda: self._enqueue(self._stream.cuda_stream))

    def _enqueue(self, stream: int) -> None:
        _checked(self._context.execute_async_v3(stream), "run the engine")

    def _in_order(self, launch: Any) -> None:
        """Torch's stream waits for the engine, so it cannot reuse a freed temporary that the engine still reads."""
        current = torch.cuda.current_stream()
        with _lock:
            self._stream.wait_stream(current)
            try:
                launch()
            finally:
                current.wait_stream(self._stream)

    def _run_graph(self, feeds: list[torch.Tensor]) -> list[torch.Tensor]:
        if self._replay is None or not self._replay.is_current():
            self._stream.synchronize()
            self._replay = None
            with torch.inference_mode(False):
                replay = Replay(
                    [feed.clone() for feed in feeds], self._new_outputs(), self._scratch_bytes, self._device
                )
            self._run([*replay.inputs, *replay.outputs], replay.scratch.memory)  # the first run does lazy set-up
            with _lock:
                capturable = not IS_RTX or self._context.is_stream_capturable(self._stream.cuda_stream)
                captured = capturable and replay.capture(self._enqueue)
            if not captured:
                logging.getLogger("monai_trt").warning(
                    "This engine runs without a CUDA graph: it cannot be captured, or cuda-bindings is not installed."
                )
                self._cuda_graph = False
                return replay.outputs
            self._replay = replay
        replay, outputs = self._replay, self._new_outputs()
        self._in_order(lambda: replay.run(self._stream, feeds, outputs))
        return outputs

    def __del__(self) -> None:
        """TensorRT's objects must not go while the GPU uses them, nor before those made from them."""
        try:
            if not torch.cuda.is_current_stream_capturing():
                self._stream.synchronize()
        except Exception:  # the interpreter is shutting down
            pass
        for name in ("_replay", "_context", "_config", "_kernels", "_engine", "_runtime"):
            vars(self).pop(name, None)


@cache
def _placeholder(device: torch.device) -> torch.Tensor:
    return torch.empty(_ALIGNMENT, dtype=torch.uint8, device=device)


def _bindable(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype == dtype and tensor.is_contiguous() and not tensor.data_ptr() % _ALIGNMENT:
        return tensor
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)


def _dimensions(dimensions: Any, name: str) -> tuple[int, ...]:
    try:
        if min(shape := tuple(dimensions), default=0) >= 0:
            return shape
    except ValueError:  # TensorRT gives a rank of -1 where the inputs contradict each other
        pass
    raise RunError(f"TensorRT cannot tell the shape of {name!r} from the inputs' shapes.{LOG.take()}")
