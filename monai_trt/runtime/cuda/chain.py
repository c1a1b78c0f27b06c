"""A plan of several steps: TensorRT's engines, with kernels of ours between them."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby

from monai_trt.options import Shape
from monai_trt.runtime.cuda.arena import Buffer, arrange
from monai_trt.runtime.cuda.graphs.replay import Replay
from monai_trt.runtime.cuda.step import Step
from monai_trt.runtime.packing import pack, unpack

MAGIC = b"monai-trt steps\n"

Offsets = dict[str | Step, int]  # in the scratch memory: of each value, and of each step's own scratch


def serialised(outputs: list[str], steps: list[bytes], channels_last: Sequence[str] = ()) -> bytes:
    """`channels_last` are inputs and outputs whose shapes the caller sees so, and the steps with the channels first."""
    edges = {"outputs": outputs, "channels_last": channels_last} if channels_last else outputs
    return MAGIC + pack([json.dumps(edges).encode(), *steps])


class Chain:
    """What its steps hand each other lies in its scratch memory, with their own."""

    def __init__(self, data: bytes, load_steps: Callable[[list[bytes]], Iterable[Step]]) -> None:
        header, *steps = unpack(data.removeprefix(MAGIC))
        self._steps = list(load_steps(steps))
        self.dtypes = {name: dtype for step in self._steps for name, dtype in step.dtypes.items()}
        computed = {name for step in self._steps for name in step.outputs}
        self.inputs = [name for name in self.dtypes if name not in computed]
        edges = json.loads(header)
        self.outputs: list[str] = edges if isinstance(edges, list) else edges["outputs"]
        self._channels_last = [] if isinstance(edges, list) else edges["channels_last"]
        self._owners: dict[str, str] = {}  # of each view, the value whose memory it shares
        for step in self._steps:
            if getattr(step, "is_view", False):
                self._owners[step.outputs[0]] = self._owners.get(step.inputs[0], step.inputs[0])
        self._outer_views = [view for view, name in self._owners.items() if name in (*self.inputs, *self.outputs)]
        self._offsets: Offsets = {}
        self._pieces = list(self._pieces_of_steps())

    def configure(self, profile: int, shapes: list[Shape], stream: int) -> tuple[list[Shape], int]:
        self._forget_graphs(stream)
        known = dict(zip(self.inputs, shapes, strict=True))
        known |= {name: (s[0], s[-1], *s[1:-1]) for name, s in known.items() if name in self._channels_last}
        last_reader = {
            self._owners.get(name, name): index for index, step in enumerate(self._steps) for name in step.inputs
        }
        buffers: dict[str | Step, Buffer] = {}
        for index, step in enumerate(self._steps):
            results, scratch_bytes = step.configure(profile, [known[name] for name in step.inputs], stream)
            known.update(zip(step.outputs, results, strict=True))
            buffers[step] = Buffer(scratch_bytes, index, index)
            for name in (name for name in step.outputs if name not in self.outputs and name not in self._owners):
                size = math.prod(known[name]) * self.dtypes[name].itemsize
                buffers[name] = Buffer(size, index, last_reader.get(name, index))
        offsets, size = arrange(*buffers.values())
        self._offsets.update(zip(buffers, offsets, strict=True))
        self._offsets.update((view, self._offsets[name]) for view, name in self._owners.items() if name in buffers)
        known |= {name: (s[0], *s[2:], s[1]) for name, s in known.items() if name in self._channels_last}
        return [known[name] for name in self.outputs], max(size, 1)  # even an empty tensor needs an address

    def enqueue(self, addresses: list[int], scratch: int, stream: int) -> None:
        given = self._given(addresses)
        for piece in self._pieces:
            if isinstance(piece, Replay):
                piece.enqueue(scratch, stream)
            else:
                _enqueue(piece, self._offsets, given, scratch, stream)

    def layer_times(self, addresses: list[int], scratch: int, stream: int) -> list[tuple[str, float]]:
        self._forget_graphs(stream)
        given = self._given(addresses)
        return [
            time
            for step in self._steps
            for time in step.layer_times(*_memory(step, self._offsets, given, scratch), stream)
        ]

    def is_capturable(self, stream: int) -> bool:
        return _are_capturable(self._steps, stream)

    def _given(self, addresses: list[int]) -> dict[str, int]:
        given = dict(zip((*self.inputs, *self.outputs), addresses, strict=True))
        return given | {view: given[self._owners[view]] for view in self._outer_views}

    def _pieces_of_steps(self) -> Iterator[Replay | list[Step]]:
        """A replay must not refer to the chain, whose engines would then outlive their model."""
        outer = {*self.inputs, *self.outputs, *self._outer_views}
        for is_inner, group in groupby(self._steps, lambda step: outer.isdisjoint((*step.inputs, *step.outputs))):
            steps = list(group)
            enqueue = partial(_enqueue, steps, self._offsets, {})
            yield Replay(enqueue, partial(_are_capturable, steps)) if is_inner else steps

    def _forget_graphs(self, stream: int) -> None:
        for piece in self._pieces:
            if isinstance(piece, Replay):
                piece.forget(stream)


def _memory(step: Step, offsets: Offsets, given: dict[str, int], scratch: int) -> tuple[list[int], int]:
    names = *step.inputs, *step.outputs
    return [given[name] if name in given else scratch + offsets[name] for name in names], scratch + offsets[step]


def _enqueue(steps: list[Step], offsets: Offsets, given: dict[str, int], scratch: int, stream: int) -> None:
    for step in steps:
        step.enqueue(*_memory(step, offsets, given, scratch), stream)


def _are_capturable(steps: list[Step], stream: int) -> bool:
    return all(step.is_capturable(stream) for step in steps)
