"""A plan of several steps: TensorRT's engines, with kernels of ours between them."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby

from monai_trt.options import Shape
from monai_trt.runtime.cuda.arena import Buffer, arrange
from monai_trt.runtime.cuda.device import has_driver_bindings
from monai_trt.runtime.cuda.graphs import capture
from monai_trt.runtime.cuda.graphs.replay import Replay
from monai_trt.runtime.cuda.step import Step
from monai_trt.runtime.packing import pack, unpack

MAGIC = b"monai-trt steps\n"
MOST_COPIED = 2**24  # bytes of a tensor, whose copy takes about as long as launching two kernels

Offsets = dict[str | Step, int]  # in the scratch memory: of each value, and of each step's own scratch
Pieces = list[Replay | list[Step]]


def serialised(outputs: list[str], steps: list[bytes], channels_last: Sequence[str] = ()) -> bytes:
    """`channels_last` are inputs and outputs whose shapes the caller sees so, and the steps with the channels first."""
    edges = {"outputs": outputs, "channels_last": channels_last}
    return MAGIC + pack([json.dumps(edges).encode(), *steps])


def loaded(data: bytes, load_steps: Callable[[list[bytes]], Iterable[Step]]) -> "Chain":
    """Returns the chain that was `serialised`."""
    header, *steps = unpack(data.removeprefix(MAGIC))
    return Chain(list(load_steps(steps)), **json.loads(header))


class Chain:
    """What its steps hand each other lies in its scratch memory. Steps that touch nothing else run as CUDA graphs.

    TensorRT takes longer to launch small layers than they take to run. So its engines work on copies of the chain's
    small inputs and outputs, and with `copies_all` every step does so for every tensor.
    """

    def __init__(self, steps: list[Step], outputs: list[str], channels_last: Sequence[str] = ()) -> None:
        self.steps, self.outputs, self._channels_last, self.copies_all = steps, outputs, channels_last, False
        self.dtypes = {name: dtype for step in steps for name, dtype in step.dtypes.items()}
        self._first = {name: index for index, step in enumerate(steps) for name in step.outputs}  # that uses a value
        self.inputs = [name for name in self.dtypes if name not in self._first]
        self._owners: dict[str, str] = {}  # of each view, the value whose memory it shares
        for step in steps:
            if getattr(step, "is_view", False):
                self._owners[step.outputs[0]] = self._owners.get(step.inputs[0], step.inputs[0])
        self._last = {self._owners.get(name, name): at for at, step in enumerate(steps) for name in _operands(step)}
        self._last |= dict.fromkeys(outputs, len(steps))
        engines = [step for step in steps if not getattr(step, "is_one_launch", False)]
        self._of_engines = {self._owners.get(name, name) for step in engines for name in _operands(step)}
        self._offsets: Offsets = {}
        self._copied: dict[str, int] = {}  # with their bytes
        self._outer: dict[str, str] = {}  # each value that lies in the caller's memory, with its owner
        self._pieces: Pieces = []
        self._known_pieces: dict[tuple[str, ...], Pieces] = {}  # by what is copied. Replays learn when to capture

    @property
    def has_failed_to_capture(self) -> bool:
        """Whether steps that could run as a graph are launched one by one."""
        return any(isinstance(piece, Replay) and piece.has_failed for piece in self._pieces)

    def configure(self, profile: int, shapes: list[Shape], stream: int) -> tuple[list[Shape], int]:
        self._forget_graphs(stream)
        known = dict(zip(self.inputs, shapes, strict=True))
        known |= {name: (s[0], s[-1], *s[1:-1]) for name, s in known.items() if name in self._channels_last}
        scratches = []
        for step in self.steps:
            results, scratch_bytes = step.configure(profile, [known[name] for name in step.inputs], stream)
            known.update(zip(step.outputs, results, strict=True))
            scratches.append(scratch_bytes)
        sizes = {name: math.prod(shape) * self.dtypes[name].itemsize for name, shape in known.items()}
        self._choose_copies(sizes)
        size = self._arrange(sizes, scratches)
        known |= {name: (s[0], *s[2:], s[1]) for name, s in known.items() if name in self._channels_last}
        return [known[name] for name in self.outputs], max(size, 1)  # even an empty tensor needs an address

    def enqueue(self, addresses: list[int], scratch: int, stream: int) -> None:
        with self._copying(addresses, scratch, stream) as given:
            for piece in self._pieces:
                if isinstance(piece, Replay):
                    piece.enqueue(scratch, stream)
                else:
                    _enqueue(piece, self._offsets, given, scratch, stream)

    def layer_times(self, addresses: list[int], scratch: int, stream: int) -> list[tuple[str, float]]:
        self._forget_graphs(stream)
        with self._copying(addresses, scratch, stream) as given:
            return [
                time
                for step in self.steps
                for time in step.layer_times(*_memory(step, self._offsets, given, scratch), stream)
            ]

    def is_capturable(self, stream: int) -> bool:
        return _are_capturable(self.steps, stream)

    def _choose_copies(self, sizes: dict[str, int]) -> None:
        edges = [*self.inputs, *self.outputs]
        small = [name for name in edges if name in self._of_engines and sizes[name] <= MOST_COPIED]
        self._copied = {name: sizes[name] for name in (edges if self.copies_all else small) if has_driver_bindings()}
        owners = {name: name for name in edges} | self._owners
        self._outer = {name: owner for name, owner in owners.items() if owner in edges and owner not in self._copied}
        if (copied := tuple(self._copied)) not in self._known_pieces:
            self._known_pieces[copied] = list(self._pieces_of_steps())
        self._pieces = self._known_pieces[copied]

    def _arrange(self, sizes: dict[str, int], scratches: list[int]) -> int:
        """Places the values and each step's own scratch, and returns the bytes that all need."""
        buffers: dict[str | Step, Buffer] = {
            name: Buffer(size, self._first.get(name, 0), self._last[name])
            for name, size in sizes.items()
            if name not in self._outer and name not in self._owners
        }
        buffers |= {step: Buffer(scratches[index], index, index) for index, step in enumerate(self.steps)}
        offsets, size = arrange(*buffers.values())
        self._offsets.update(zip(buffers, offsets, strict=True))
        self._offsets.update((view, self._offsets[name]) for view, name in self._owners.items() if name in buffers)
        return size

    @contextmanager
    def _copying(self, addresses: list[int], scratch: int, stream: int) -> Iterator[dict[str, int]]:
        """Copies inputs before the block, and outputs after it. It gives the addresses in the caller's memory."""
        given = dict(zip((*self.inputs, *self.outputs), addresses, strict=True))
        for name in filter(self._copied.__contains__, self.inputs):
            capture.copy(scratch + self._offsets[name], given[name], self._copied[name], stream)
        yield {name: given[owner] for name, owner in self._outer.items()}
        for name in filter(self._copied.__contains__, self.outputs):
            capture.copy(given[name], scratch + self._offsets[name], self._copied[name], stream)

    def _pieces_of_steps(self) -> Iterator[Replay | list[Step]]:
        """A replay must not refer to the chain, whose engines would then outlive their model."""
        for is_inner, group in groupby(self.steps, lambda step: self._outer.keys().isdisjoint(_operands(step))):
            steps = list(group)
            enqueue = partial(_enqueue, steps, self._offsets, {})
            yield Replay(enqueue, partial(_are_capturable, steps)) if is_inner else steps

    def _forget_graphs(self, stream: int) -> None:
        for piece in self._pieces:
            if isinstance(piece, Replay):
                piece.forget(stream)


def _operands(step: Step) -> tuple[str, ...]:
    return *step.inputs, *step.outputs


def _memory(step: Step, offsets: Offsets, given: dict[str, int], scratch: int) -> tuple[list[int], int]:
    addresses = [given[name] if name in given else scratch + offsets[name] for name in _operands(step)]
    return addresses, scratch + offsets[step]


def _enqueue(steps: list[Step], offsets: Offsets, given: dict[str, int], scratch: int, stream: int) -> None:
    for step in steps:
        step.enqueue(*_memory(step, offsets, given, scratch), stream)


def _are_capturable(steps: list[Step], stream: int) -> bool:
    return all(step.is_capturable(stream) for step in steps)
