"""Stops a build in each of its stages, with torch's patches in place, so that tests need not race it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import wraps
from unittest.mock import patch

import onnx_ir as ir
from torch import fx, nn

_STEPS = [(nn.Module, "_call_impl"), (fx.Graph, "create_node"), (ir.passes.Sequential, "call")]


@contextmanager
def at_each_moment(act):
    """Calls `act` whenever this thread calls a module, adds a node to a graph, or starts to optimise one."""
    thread = threading.current_thread()

    def after_acting(step):
        @wraps(step)
        def acting(*args, **kwargs):
            if threading.current_thread() is thread:
                act()
            return step(*args, **kwargs)

        return acting

    with ExitStack() as patches:
        for owner, name in _STEPS:
            patches.enter_context(patch.object(owner, name, after_acting(getattr(owner, name))))
        yield


@contextmanager
def meanwhile(work):
    """Another thread does `work` at each moment. Gives a list that has the results after the block."""
    futures, results = [], []

    def hand_over():
        futures.append(other.submit(work))
        futures[-1].exception(timeout=120)

    with ThreadPoolExecutor(1) as other, at_each_moment(hand_over):
        yield results
    results += [future.result() for future in futures]
    assert results
