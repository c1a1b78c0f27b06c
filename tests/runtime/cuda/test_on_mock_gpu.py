"""Our order of work and use of memory, on a mock device. This is no proof that a GPU or TensorRT works."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_float, c_int, c_uint64, string_at
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir
import pytest
import torch

from monai_trt import BuildError, RunError
from monai_trt.guards import checksums, reductions
from monai_trt.guards.extremes import Images, queue_kernel
from monai_trt.kernels import sizing
from monai_trt.kernels.nodes import Code, Kernel, kernel_node
from monai_trt.runtime.cuda import chain
from monai_trt.runtime.cuda.device import has_driver_bindings
from monai_trt.runtime.cuda.engine import CudaEngine
from monai_trt.runtime.cuda.launch import Launch, serialised
from monai_trt.runtime.overlap import OverlappedChecks
from tests.helpers import warnings_in
from tests.runtime.cuda.mock_gpu import MockGpu, floats

with_and_without_graph = pytest.mark.parametrize("cuda_graph", [False, True])


@pytest.fixture(params=[1, -1], ids=["oldest stream first", "newest stream first"])
def gpu(request, monkeypatch):
    yield MockGpu(monkeypatch, request.param)
    has_driver_bindings.cache_clear()


class Sum:
    """A step that gives 1 plus the sum of its inputs, and NaN or zeros if any two of its buffers overlap."""

    def __init__(self, gpu, inputs, output):
        self.gpu, self.inputs, self.outputs, self.after_enqueue = gpu, list(inputs), [output], lambda stream: None
        self.dtypes = dict.fromkeys(inputs + output, torch.float32)

    def configure(self, profile, shapes, stream):
        (self.size,) = shapes[0]
        return shapes[:1], 4 * self.size

    def enqueue(self, addresses, scratch, stream):
        *inputs, output, own = (floats(address, self.size) for address in (*addresses, scratch))

        def work():
            own[:] = output[:] = np.nan
            own[:] = 1 + sum(inputs)
            output[:] = 0
            output[:] += own

        self.gpu.streams[stream].put(work)
        self.after_enqueue(self.gpu.streams[stream])

    def is_capturable(self, stream):
        return True


def engine_of(gpu, cuda_graph=False, are_kernels=True):
    """It gives 3x + 9, and its steps. The four in the middle touch only scratch memory, and `a` outlives three."""
    steps = [Sum(gpu, *names) for names in map(str.split, ["x a", "a b", "b c", "bc d", "ad e", "e y"])]
    for step in steps:
        step.is_one_launch = are_kernels
    return CudaEngine(chain.Chain(steps, ["y"]), bytes, gpu, cuda_graph), steps


def queue_fill(gpu, size, value):
    x = torch.empty(size, dtype=torch.float32, device=gpu)
    gpu.current_stream().put(partial(floats(x.data_ptr(), size).fill, value))
    return x


def queue_read(gpu, tensor):
    values, memory = [], floats(tensor.data_ptr(), len(tensor))
    gpu.current_stream().put(lambda: values.extend(memory))
    return values


def check_calls(gpu, engine, sizes):
    """Nothing waits between the calls, and each takes the memory that the one before has freed."""
    results = [queue_read(gpu, engine({"x": queue_fill(gpu, size, x)}, 0)["y"]) for x, size in enumerate(sizes)]
    gpu.current_stream().synchronize()
    assert results == [[3 * x + 9] * size for x, size in enumerate(sizes)]


@with_and_without_graph
def test_calls_run_in_order_with_the_callers_stream_and_nothing_waits(gpu, cuda_graph):
    engine, _ = engine_of(gpu, cuda_graph)
    check_calls(gpu, engine, [200] * 6)
    assert gpu.replays == 4
    y = engine({"x": queue_fill(gpu, 200, 100)}, 0)["y"]
    assert gpu.replays == 4 and 309 not in y


@with_and_without_graph
def test_new_shapes_get_new_graphs_once_the_old_ones_have_run(gpu, cuda_graph):
    check_calls(gpu, engine_of(gpu, cuda_graph)[0], [100] * 4 + [300] * 6 + [0, 100])
    assert gpu.replays == 4


def test_engines_at_the_edges_join_the_graph_while_their_tensors_are_small(gpu, monkeypatch):
    monkeypatch.setattr(chain, "MOST_COPIED", 4 * 100)
    (engine, steps), launches = engine_of(gpu, are_kernels=False), []
    for step in steps[0], steps[-1]:
        step.after_enqueue = lambda stream: launches.append(stream.captured is None)
    for size, plain_calls in (100, 2), (101, 9), (50, 4):
        check_calls(gpu, engine, [size] * 9)
        assert sum(launches) == 2 * plain_calls
        launches.clear()


def test_an_input_of_another_type_layout_or_alignment_is_copied(gpu):
    engine, steps = engine_of(gpu)
    steps[0].enqueue = lambda addresses, *rest: (seen.append(floats(addresses[0], 4).tolist()), at.append(addresses[0]))
    block, seen, at = torch.empty(9, dtype=torch.float32, device=gpu).copy_(torch.arange(9)), [], []
    for x in block[:4], block[:8:2], block[1:5], block.view(torch.int32)[:4].clone().fill_(7):
        engine({"x": x}, 0)
    assert seen == [[0, 1, 2, 3], [0, 2, 4, 6], [1, 2, 3, 4], [7] * 4]
    assert at[0] == block.data_ptr() and block[1:].data_ptr() not in at


@with_and_without_graph
def test_a_graph_leaves_the_next_owner_of_its_memory_alone(gpu, cuda_graph):
    engine, _ = engine_of(gpu, cuda_graph)
    check_calls(gpu, engine, [200] * 4)
    bystanders = []
    for stream in gpu.streams:
        with gpu.on_stream(stream):
            bystanders += [torch.empty(2**14, dtype=torch.float32, device=gpu).fill_(7) for _ in range(4)]
    check_calls(gpu, engine, [200] * 6)
    assert gpu.replays >= 4 and all((tensor == 7).all() for tensor in bystanders)


def test_outputs_that_the_caller_keeps_do_not_displace_the_graph(gpu):
    engine, _ = engine_of(gpu, cuda_graph=True)
    kept = [engine({"x": queue_fill(gpu, 8, x)}, 0)["y"] for x in range(6)]
    gpu.default.synchronize()
    assert gpu.replays == 4 and [y.unique().item() for y in kept] == [9, 12, 15, 18, 21, 24]


@with_and_without_graph
def test_two_threads_with_streams_of_their_own_take_turns(gpu, cuda_graph):
    def work(size):
        engine, steps = engine_of(gpu, cuda_graph)
        steps[0].after_enqueue = lambda stream: (turns.append(size), time.sleep(0.002))  # which lets the other in
        steps[-1].after_enqueue = lambda stream: turns.append(size)
        with gpu.on_stream(torch.cuda.Stream()):
            check_calls(gpu, engine, [size] * 20)

    turns = []
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, [100, 300]))
    assert turns[::2] == turns[1::2] and gpu.replays


@with_and_without_graph
def test_the_callers_own_capture_gets_plain_steps_and_keeps_them_loaded(gpu, cuda_graph):
    engine, steps = engine_of(gpu, cuda_graph)
    check_calls(gpu, engine, [8] * 4)
    with gpu.on_stream(torch.cuda.Stream()) as stream:
        stream.captured, x, unloaded = [], torch.empty(8, dtype=torch.float32, device=gpu), []
        for _ in range(8):
            y = engine({"x": x}, 0)["y"]
    weakref.finalize(steps[0], unloaded.append, True)
    del engine, steps
    x.fill_(5)
    for work in stream.captured:
        work()
    assert y.tolist() == [24] * 8 and gpu.replays == 2 and not unloaded


def test_a_dropped_engine_finishes_its_work(gpu):
    y = engine_of(gpu)[0]({"x": queue_fill(gpu, 8, 1)}, 0)["y"]
    assert y.tolist() == [12] * 8


@with_and_without_graph
@pytest.mark.parametrize("culprit", ["step", "driver"])
def test_after_a_failed_capture_the_steps_are_launched(gpu, caplog, cuda_graph, culprit):
    def refuse(stream):
        if stream.captured is not None:
            attempts.append(stream)
            if culprit == "step":
                raise RunError("not during a capture")

    (engine, steps), attempts = engine_of(gpu, cuda_graph), []
    steps[2].after_enqueue = refuse
    if culprit == "driver":
        gpu.driver.cuGraphInstantiate = lambda *_: (2, None)
    check_calls(gpu, engine, [8] * 12)
    assert len(attempts) == 1 and all(stream.captured is None for stream in attempts)
    assert (gpu.replays, len(warnings_in(caplog))) == (0, cuda_graph)


@with_and_without_graph
def test_a_step_that_cannot_be_captured_gives_one_warning_if_a_graph_was_asked_for(gpu, caplog, cuda_graph):
    engine, steps = engine_of(gpu, cuda_graph)
    steps[2].is_capturable = lambda stream: False
    check_calls(gpu, engine, [8] * 6)
    assert (gpu.replays, len(warnings_in(caplog))) == (0, cuda_graph)


@pytest.mark.parametrize("method", ["configure", "after_enqueue"])
def test_a_failed_step_harms_neither_the_callers_memory_nor_the_next_call(gpu, monkeypatch, method):
    def fail(*_):
        raise RunError("this step fails")

    engine, steps = engine_of(gpu)
    check_calls(gpu, engine, [8])
    with monkeypatch.context() as patch, pytest.raises(RunError, match="this step fails"):
        patch.setattr(steps[-1], method, fail)
        engine({"x": queue_fill(gpu, 300, 1)}, 0)
    gc.collect()
    bystanders = [queue_fill(gpu, 2**14, 7) for _ in range(4)]
    check_calls(gpu, engine, [8])
    assert all((tensor == 7).all() for tensor in bystanders)


def scale(grid, x: c_uint64, absent: c_uint64, z: c_uint64, y: c_uint64, weights: c_uint64, slope: c_float, n: c_int):
    assert grid[:2] == (2, 3)
    floats(y, grid[2] * n)[:] = floats(x, grid[2] * n) * floats(weights, 1) + slope + absent + floats(z, 1)


@dataclass(frozen=True)
class Rows(sizing.Sizing):
    blocks: tuple[int, int]

    def launch(self, shapes):
        assert shapes[1:] == ((), (1,))
        return sizing.Launch(self.blocks, 32, {"n": shapes[0][1]}, [shapes[0]])


def kernel_step(waits=False):
    code = Code(str(time.time_ns()).encode(), 0, waits)  # loaded code stays, and would be another test's
    x, y = (ir.val(name, ir.DataType.FLOAT) for name in "xy")
    constant = ir.val("z", ir.DataType.FLOAT, const_value=ir.tensor(np.float32([7])))
    kernel = Kernel("scale", Rows((2, 3)), lambda: code, np.float32(3).tobytes, (0.5,))
    return Launch(serialised(kernel_node(kernel, [x, None, constant], [y])), torch.device("cpu"))


@pytest.mark.parametrize("waits", [False, True])
def test_a_kernel_gets_its_grid_addresses_weights_constants_slopes_and_sizes(gpu, waits):
    gpu.kernels["scale"] = scale
    engine, inputs = (
        CudaEngine(kernel_step(waits), bytes, gpu, False),
        [torch.rand(shape) for shape in [(2, 6), (0, 6), (5, 9)]],
    )
    stored = [torch.empty(x.shape, device=gpu).copy_(x) for x in inputs]
    outputs = [engine({"x": x}, 0)["y"] for x in stored]
    gpu.default.synchronize()
    torch.testing.assert_close(outputs, [3 * x + 7.5 for x in inputs])
    assert gpu.early_launches == 2 * waits


def test_a_kernel_that_the_driver_refuses_is_an_error_of_the_build(gpu):
    gpu.driver.cuModuleLoadData = lambda cubin: (209, None)
    with pytest.raises(BuildError, match=r"scale kernel cannot be loaded.*209"):
        kernel_step()


def run_beside(gpu, beside, done, error=None):
    def queue_checks():
        (stream := gpu.current_stream()).put(partial(done.append, "checks"))
        if error:
            raise error
        return stream.synchronize

    gpu.default.put(partial(done.append, "caller"))
    beside.run(gpu, lambda: gpu.default.put(partial(done.append, "engine")), queue_checks)


@pytest.mark.parametrize("rest_of_the_engine", [0, 5])
def test_checks_follow_the_callers_work_and_never_wait_for_the_engines_end(gpu, monkeypatch, rest_of_the_engine):
    gpu.ms_between_events = rest_of_the_engine
    monkeypatch.setattr("monai_trt.runtime.overlap.perf_counter", lambda: done.count("engine"))
    beside, calls = OverlappedChecks(), []
    for _ in range(4):
        run_beside(gpu, beside, done := [])
        calls.append(" ".join(done))
        for stream in gpu.streams:
            stream.synchronize()
    later = "caller engine checks" if rest_of_the_engine else "caller checks engine"
    assert calls == {1: ["caller engine checks"] * 2 + [later] * 2, -1: ["caller checks"] * 4}[gpu.order]


def test_the_host_checks_once_all_is_queued_and_before_any_wait(gpu):
    overlap, seen = OverlappedChecks(), []

    def queue():
        (stream := gpu.current_stream()).put(list)
        return stream.synchronize

    for _ in range(4):
        overlap.run(gpu, queue, queue, lambda: seen.append(sum(each is list for s in gpu.streams for each in s.queue)))
        gpu.default.synchronize()
    assert seen == [2] * 4


def test_checks_that_are_interrupted_have_ended_before_the_caller_frees_anything(gpu):
    with pytest.raises(KeyboardInterrupt):
        run_beside(gpu, OverlappedChecks(), done := [], KeyboardInterrupt)
    assert "checks" in done and gpu.current_stream() is gpu.default


def hand_over(words, on_host, count):
    floats(on_host, count + 1)[:], floats(words, count + 1)[:] = floats(words, count + 1), 0


def add_bytes(grid, result: c_uint64 * 3, chunks: c_uint64, count: c_uint64):
    for data, size, _, tensor in floats(chunks, 8 * count).view(np.int64).reshape(-1, 4).tolist():
        c_uint64.from_address(result[0] + 8 * tensor).value += sum(string_at(data, size))
    hand_over(*result)


def find_extremes(grid, result: c_uint64 * 3, table: c_uint64 * 7):
    data, values, step, kind, first, blocks, end = table
    assert (step, kind, first, end) == (values, 0, 0, grid[0])
    bits = floats(data, values * end // blocks).view(np.int32).reshape(-1, values)
    found = (bits ^ (bits >> 31 | np.int32(-(2**31)))).view(np.uint32)
    keys = floats(result[0], 2 * len(found)).view(np.uint32).reshape(-1, 2).T
    np.maximum(keys, [~found.min(1), found.max(1)], out=keys)
    hand_over(*result)


def queue_rows(launcher, x):
    return queue_kernel(launcher, [Images(x, 1)])


@pytest.fixture
def launcher(gpu, monkeypatch):
    gpu.kernels |= {"checksums": add_bytes, "extremes": find_extremes}
    monkeypatch.setattr(reductions, "compiled", bytes)
    return reductions.Launcher(gpu)


def test_each_check_gets_its_own_result_from_buffers_that_are_used_again(gpu, launcher):
    weight, x = np.ones(2**17 + 5, np.uint8), torch.randn(3, 64)
    queue = checksums.kernel_queue(launcher, [weight.ctypes.data] * 2, [len(weight), 7], torch.device("cpu"))
    for value in range(4):
        gpu.default.put(partial(weight.fill, value))
        sums, extremes = queue(), queue_rows(launcher, x.mul_(-0.5))
        gpu.default.put(list)
        assert extremes() == [torch.stack(x.aminmax(dim=1), 1).tolist()] and sums() == [value * len(weight), value * 7]
        assert list in gpu.default.queue
        del sums, extremes
    assert len(gpu.allocations) == 4 and not gpu.contexts


def test_a_check_that_nobody_waited_for_spoils_no_later_one(gpu, launcher):
    small, large = torch.rand(1, 64), 5 + torch.rand(1, 64)
    queue_rows(launcher, large)
    with gpu.on_stream(torch.cuda.Stream()):
        extremes = queue_rows(launcher, small)
    for stream in gpu.streams[::-1]:
        stream.synchronize()
    assert extremes() == [[[small.min(), small.max()]]]
