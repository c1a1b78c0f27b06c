"""A TensorRT engine, loaded, with its execution context."""

import math
from operator import lt
from typing import Any

import torch

from monai_trt.backends.tensorrt.library import IS_RTX, LOG, trt
from monai_trt.errors import RunError, ShapeError
from monai_trt.options import Shape
from monai_trt.process.locks import Lock
from monai_trt.runtime.cuda.device import Stream, has_driver_bindings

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


class RuntimeCache:
    """The kernels that TensorRT-RTX has compiled. A plan's engines share them, since many are alike."""

    def __init__(self, saved: bytes | None) -> None:
        self.lock = Lock()  # RTX compiles one kernel at a time anyway
        self._saved, self._size = saved, 0
        self._objects: list[Any] = []  # RTX's cache, and what that was made from

    def serve(self, config: Any, *origins: Any) -> None:
        """Has a runtime config use this cache. The first call creates it, and keeps `origins` alive for it."""
        if not self._objects:
            self._objects = [_checked(config.create_runtime_cache(), "create a runtime cache"), config, *origins]
            if self._saved and self._objects[0].deserialize(self._saved):  # it does not fit after a change of driver
                self._size = len(self._saved)
            self._saved = None
        _checked(config.set_runtime_cache(self._objects[0]), "use the runtime cache")

    def if_grown(self) -> bytes | None:
        """Returns the serialised cache, or None if nothing was added since it was last loaded or returned."""
        serialised = self._objects[0].serialize() if self._objects else None
        if serialised is None or serialised.nbytes <= self._size:
            return None
        self._size = serialised.nbytes
        return bytes(serialised)

    def __del__(self) -> None:
        while self._objects:
            self._objects.pop(0)


class Context:
    """The `Step` of one TensorRT engine. Raises RunError if the engine does not load."""

    def __init__(self, serialised: bytes, runtime_cache: RuntimeCache) -> None:
        LOG.clear()
        trt.init_libnvinfer_plugins(LOG, "")
        self._runtime = trt.Runtime(LOG)
        self._engine = engine = _checked(self._runtime.deserialize_cuda_engine(serialised), "load the plan")
        self._runtime_cache = runtime_cache
        self._config: Any = None
        self._retired: list[tuple[Any, Any]] = []  # configs and contexts that the caller's CUDA graphs still use
        self._side_streams: list[Stream] = []
        self._context = self._create_context()

        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.dtypes = {name: _DTYPES[engine.get_tensor_dtype(name)] for name in names}
        self.inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        if on_host := [name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST]:
            raise RunError(f"The values of {on_host} set a shape inside the engine. Pass them as Python ints.")

        self._scratch_bytes = 0
        self._is_in_callers_graph = False

    def _create_context(self) -> Any:
        context = _checked(self._bare_context(), "create an execution context")
        self._has_run: set[int] = set()  # in these profiles
        # TensorRT's own side streams block with the default stream, whose use would then fail during our captures.
        if self._engine.num_aux_streams and has_driver_bindings():
            self._side_streams += (streams := [Stream() for _ in range(self._engine.num_aux_streams)])
            context.set_aux_streams([stream.address for stream in streams])
        return context

    def _bare_context(self) -> Any:
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not IS_RTX:
            return self._engine.create_execution_context(strategy)
        self._config = config = _checked(self._engine.create_runtime_config(), "create a runtime config")
        config.set_execution_context_allocation_strategy(strategy)
        # The default runs slow kernels for a new shape while it compiles, and a CUDA graph would keep those.
        config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        with self._runtime_cache.lock:
            self._runtime_cache.serve(config, self._engine, self._runtime)
            return self._engine.create_execution_context(config)

    def configure(self, profile: int, shapes: list[Shape], stream: int) -> tuple[list[Shape], int]:
        LOG.clear()
        if self._is_in_callers_graph and not torch.cuda.is_current_stream_capturing():
            self._retired.append((self._config, self._context))  # new shapes would change what that graph reads
            self._context = self._create_context()
            self._is_in_callers_graph = False
        context = self._context
        if profile != context.active_optimization_profile:
            try:
                changed = context.set_optimization_profile_async(profile, stream)
            except RuntimeError:  # this one raises instead
                changed = False
            _checked(changed, "change profile")
        if IS_RTX and profile not in self._has_run and not torch.cuda.is_current_stream_capturing():
            self._run_at_optimum(profile, shapes, stream)
        return self._set_shapes(shapes)

    def _run_at_optimum(self, profile: int, shapes: list[Shape], stream: int) -> None:
        """Makes a first run on zeros, unless the call is at least as large as the profile's optimum.

        If an image has a single voxel in a context's first run, RTX 1.6.1 gives wrong results at all larger sizes.
        """
        engine = self._engine
        usual = [
            tuple(engine.get_tensor_profile_shape(name, profile)[1]) if -1 in engine.get_tensor_shape(name) else shape
            for name, shape in zip(self.inputs, shapes, strict=True)
        ]
        first = int(any(len(shape) > 3 for shape in shapes))  # a batch of images has no part in it
        if any(any(map(lt, shape[first:], other[first:])) for shape, other in zip(shapes, usual, strict=True)):
            results, scratch_bytes = self._set_shapes(usual)
            sizes = zip((*self.inputs, *self.outputs), (*usual, *results), strict=True)
            counts = [*(math.prod(shape) * self.dtypes[name].itemsize for name, shape in sizes), scratch_bytes]
            try:
                memory = [torch.zeros(max(count, 1), dtype=torch.uint8, device="cuda") for count in counts]
            except torch.OutOfMemoryError as error:
                raise RunError(
                    f"The GPU lacks the memory for a first run at {usual}. Choose a smaller range."
                ) from error
            *addresses, scratch = (each.data_ptr() for each in memory)
            torch.cuda.current_stream().synchronize()
            try:
                self.enqueue(addresses, scratch, stream)
            finally:
                torch.cuda.ExternalStream(stream).synchronize()

    def _set_shapes(self, shapes: list[Shape]) -> tuple[list[Shape], int]:
        context = self._context
        for name, shape in zip(self.inputs, shapes, strict=True):
            if not context.set_input_shape(name, tuple(shape)):
                raise ShapeError(f"TensorRT rejects shape {tuple(shape)} for input {name!r}.{LOG.take()}")
        results = [_dimensions(context.get_tensor_shape(name), name) for name in self.outputs]
        LOG.clear()
        self._scratch_bytes = context.update_device_memory_size_for_shapes()
        _checked(bool(self._scratch_bytes) or not LOG.has_errors(), "size its scratch memory")  # 0 is a size too
        return results, self._scratch_bytes

    def enqueue(self, addresses: list[int], scratch: int, stream: int) -> None:
        """Queues a run. A logged error raises RunError, since some failures only log and leave zeros."""
        LOG.clear()
        if stream == torch.cuda.current_stream().cuda_stream:  # our own captures have another
            self._is_in_callers_graph |= torch.cuda.is_current_stream_capturing()
        for name, address in zip((*self.inputs, *self.outputs), addresses, strict=True):
            _checked(self._context.set_tensor_address(name, address), "bind a tensor")
        self._context.set_device_memory(scratch if self._scratch_bytes else 0, self._scratch_bytes)
        _checked(self._context.execute_async_v3(stream) and not LOG.has_errors(), "run the engine")
        self._has_run.add(self._context.active_optimization_profile)

    def layer_times(self, addresses: list[int], scratch: int, stream: int) -> list[tuple[str, float]]:
        self._context.profiler = self._profiler = _Profiler()
        self.enqueue(addresses, scratch, stream)
        return self._profiler.times

    def is_capturable(self, stream: int) -> bool:
        return not IS_RTX or self._context.is_stream_capturable(stream)

    def __del__(self) -> None:
        """TensorRT's objects must not go before those made from them."""
        for name in ("_retired", "_context", "_side_streams", "_config", "_runtime_cache", "_engine", "_runtime"):
            vars(self).pop(name, None)


def _dimensions(dimensions: Any, name: str) -> Shape:
    try:
        if min(shape := tuple(dimensions), default=0) >= 0:
            return shape
    except ValueError:  # TensorRT gives a rank of -1 where the inputs contradict each other
        pass
    raise RunError(f"TensorRT cannot tell the shape of {name!r} from the inputs' shapes.{LOG.take()}")
