"""A stand-in for the CUDA driver and for torch's streams, on the host's memory.

It tests our own logic of order and memory. It is no proof that a GPU or TensorRT works, and has nothing of TensorRT.
A stream is a queue, whose work is put off until somebody waits. So a missing wait gives a wrong result every time.
"""

import ctypes
import math
import sys
import threading
import weakref
from collections import defaultdict, deque
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch


def floats(address, count):
    return np.frombuffer((ctypes.c_float * count).from_address(address), np.float32)


class Stream:
    def __init__(self, gpu, *_, **__):
        self.gpu, self.queue, self.captured, self.cuda_stream = gpu, deque(), None, len(gpu.streams)
        gpu.streams.append(self)

    def put(self, work):
        """`work` is a function, or an event to wait for."""
        (self.queue if self.captured is None else self.captured).append(work)

    def wait_event(self, event):
        self.put(getattr(event, "reached", event))

    def record_event(self, reused=None):
        if reused:
            reused.record(self)
            return reused
        assert self.captured is None, "this would draw another stream into the capture"
        self.put((event := threading.Event()).set)
        event.synchronize = partial(self.synchronize, until=event.is_set)
        return event

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def query(self):
        return not self.queue

    def can_go_on(self):
        return self.queue and (callable(self.queue[0]) or self.queue[0].is_set())

    def synchronize(self, until=bool):
        assert self.gpu.current_stream().captured is None, "a wait breaks the caller's capture"
        with self.gpu.lock:
            while self.queue and not until():
                work = next(filter(Stream.can_go_on, self.gpu.streams[:: self.gpu.order])).queue.popleft()
                if callable(work):
                    work()


class Event:
    """Until it is recorded, there is nothing to wait for."""

    def __init__(self, enable_timing=False):
        self.stream = self.reached = None

    def record(self, stream):
        self.stream, self.reached = stream, stream.record_event()

    def synchronize(self):
        if self.stream:
            self.reached.synchronize()

    def query(self):
        return self.reached.is_set()

    def elapsed_time(self, later):
        return later.stream.gpu.ms_between_events


class MockGpu:
    """It is also the device. With an `order` of 1 the oldest stream that can go on does so, and with -1 the newest."""

    type = "cuda"

    def __init__(self, monkeypatch, order):
        self.order, self.streams, self.lock, self.thread = order, [], threading.RLock(), threading.local()
        self.default, self.free_blocks, self.kernels, self.replays = Stream(self), defaultdict(list), {}, 0
        self.early_launches = self.ms_between_events = 0
        self.allocations, self.contexts = [], []
        self.driver = _driver(self)
        monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(driver=self.driver))
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", self.driver)
        monkeypatch.setattr(torch, "empty", partial(self._empty, torch.empty))
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
        for name, function in {
            "Stream": partial(Stream, self),
            "Event": Event,
            "stream": self.on_stream,
            "set_stream": partial(setattr, self.thread, "stream"),
            "current_stream": self.current_stream,
            "is_current_stream_capturing": lambda: self.current_stream().captured is not None,
            "device": nullcontext,
            "mem_get_info": tuple,
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)

    def current_stream(self, device=None):
        return getattr(self.thread, "stream", self.default)

    @contextmanager
    def on_stream(self, stream):
        before, self.thread.stream = self.current_stream(), stream
        try:
            yield stream
        finally:
            self.thread.stream = before

    def _empty(self, original, *shape, device=None, **options):
        """As in torch, a freed block goes at once to the next tensor of its stream, whatever is still queued."""
        if device is not self:
            return original(*shape, device=device, **options)
        like = original(*shape, device="meta", **options)
        if not like.numel():
            return original(*shape, **options)
        with self.lock:
            pool = self.free_blocks[self.current_stream(), math.ceil(like.nbytes / 2**16)]
            block = pool.pop() if pool else np.zeros(like.nbytes + 2**17, np.uint8)
        memory = block[-block.ctypes.data % 512 :][: like.nbytes]
        weakref.finalize(memory, pool.append, block)
        return torch.from_numpy(memory).view(like.dtype).view(like.shape)


def _driver(gpu):
    def end_capture(stream):
        graph, gpu.streams[stream].captured = gpu.streams[stream].captured, None
        return graph

    def replay(graph):
        assert graph, "the graph was destroyed before it ran"
        gpu.replays += 1
        for work in graph:
            work()

    def launch(kernel, x, y, z, threads, _y, _z, shared_bytes, stream, pointers, extra):
        assert x * y * z, "CUDA refuses an empty grid"
        arguments = (_copied(kind, pointer) for kind, pointer in _arguments(kernel, pointers))
        gpu.streams[stream].put(partial(kernel, (x, y, z), *arguments))

    def launch_with(config, kernel, pointers, extra):
        grid = config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX, config.blockDimY, config.blockDimZ
        gpu.early_launches += config.numAttrs
        launch(kernel, *grid, config.sharedMemBytes, config.hStream, pointers, extra)

    def allocate(size, flags=None):
        gpu.allocations.append(np.full(size, 255, np.uint8))
        return gpu.allocations[-1].ctypes.data

    calls = {
        "cuCtxGetCurrent": object,
        "cuCtxPushCurrent": gpu.contexts.append,
        "cuCtxPopCurrent": gpu.contexts.pop,
        "cuMemAlloc": allocate,
        "cuMemHostAlloc": allocate,
        "cuMemsetD8Async": lambda *args: gpu.streams[args[3]].put(partial(ctypes.memset, *args[:3])),
        "cuStreamCreate": lambda flags: Stream(gpu).cuda_stream,
        "cuStreamDestroy": lambda stream: None,
        "cuStreamSynchronize": lambda stream: gpu.streams[stream].synchronize(),
        "cuStreamIsCapturing": lambda stream: gpu.streams[stream].captured is not None,
        "cuStreamBeginCapture": lambda stream, mode: setattr(gpu.streams[stream], "captured", []),
        "cuStreamEndCapture": end_capture,
        "cuGraphInstantiate": lambda graph, flags: list(graph),
        "cuGraphLaunch": lambda graph, stream: gpu.streams[stream].put(partial(replay, graph)),
        "cuGraphDestroy": list.clear,
        "cuGraphExecDestroy": list.clear,
        "cuMemcpyDtoDAsync": lambda *args: gpu.streams[args[3]].put(partial(ctypes.memmove, *args[:3])),
        "cuModuleLoadData": lambda cubin: gpu.kernels,
        "cuModuleGetFunction": lambda module, name: module[name.decode()],
        "cuFuncSetAttribute": lambda *_: None,
        "cuLaunchKernel": launch,
        "cuLaunchKernelEx": launch_with,
    }
    return SimpleNamespace(
        **{name: lambda *args, call=call: (0, call(*args)) for name, call in calls.items()},
        CUlaunchConfig=SimpleNamespace,
        CUlaunchAttribute=lambda: SimpleNamespace(value=SimpleNamespace()),
        CUlaunchAttributeID=SimpleNamespace(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION=6),
        CUstream_flags=SimpleNamespace(CU_STREAM_NON_BLOCKING=1),
        CUstreamCaptureMode=SimpleNamespace(CU_STREAM_CAPTURE_MODE_RELAXED=2),
        CUstreamCaptureStatus=SimpleNamespace(CU_STREAM_CAPTURE_STATUS_NONE=0),
        CUfunction_attribute=SimpleNamespace(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8),
    )


def _copied(kind, pointer):
    argument = kind.from_address(pointer)
    return list(argument) if isinstance(argument, ctypes.Array) else argument.value


def _arguments(kernel, pointers):
    """A kernel is a Python function of the grid and of arguments that are annotated with their C types."""
    kinds = kernel.__annotations__.values()
    return zip(kinds, (ctypes.c_void_p * len(kinds)).from_address(pointers), strict=True)
