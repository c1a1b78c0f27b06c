"""Another thread forks during a build, as a DataLoader does. A child cannot use CUDA, so this runs on the CPU."""

import gc
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import count

import pytest
import torch
from filelock import FileLock
from torch import nn

from monai_trt import release, trt_compile
from monai_trt.call.signature import read_call, read_signature
from monai_trt.model.eager import dry_run
from monai_trt.process.locks import Lock
from monai_trt.torch_internals import Internal
from tests.builder.moments import meanwhile
from tests.helpers import Net, assert_same, record

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def succeeds_in_a_child(function):
    def run():
        torch.set_num_threads(1)  # OpenMP's threads are gone too
        with torch.no_grad():
            function()
        os._exit(0)  # a pool's thread that has forked would try to join itself

    child = FORK.Process(target=run)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode == 0


def on_the_cpu(base):
    return trt_compile(Net().eval(), base)


def is_right(model, x):
    assert_same(model(x), model.orig_forward(x), 1e-4)


def test_a_child_of_a_build_gets_right_answers(base):
    model, warm, moments, outcomes = on_the_cpu(base), torch.randn(2, 4), count(), []
    with torch.no_grad():
        model(warm)

    def work():
        is_right(model, warm)
        is_right(model, torch.randn(3, 4))  # which the parent is building
        is_right(model, torch.randn(5, 4))
        assert (record(model).builds, record(model).fallback_calls) == (1, 2)
        network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        assert "tensor" in repr(network(warm)) and not torch.compiler.is_compiling()
        assert Internal.COMPILE_LOCK.get().acquire(blocking=False)

    def fork_now_and_then():
        if not next(moments) % 8 and all(outcomes):
            outcomes.append(succeeds_in_a_child(work))

    with meanwhile(fork_now_and_then), torch.no_grad():
        model.forward(torch.randn(3, 4))
    assert len(outcomes) > 2 and all(outcomes) and record(model).builds == 2


def test_a_child_can_drop_an_engine_that_has_threads(base, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    model, x = on_the_cpu(base), torch.randn(2, 4)
    with torch.no_grad():
        model(x)
    gc.collect()  # a child could not free what earlier tests left on a GPU
    assert succeeds_in_a_child(lambda: (release(model), gc.collect(), is_right(model, x)))


def test_a_child_does_not_keep_the_lock_on_the_plans(base):
    children, done = [], FORK.Event()

    def fork_once():
        if not children:
            children.append(FORK.Process(target=done.wait, args=[120]))
            children[0].start()

    with meanwhile(fork_once), torch.no_grad():
        on_the_cpu(base).forward(torch.randn(2, 4))
    try:
        with FileLock(f"{base}.plan.lock", timeout=30):
            assert children[0].is_alive()
    finally:
        done.set()
        children[0].join()


def test_a_child_frees_the_locks_of_other_threads_and_keeps_its_own():
    theirs, ours = Lock(), Lock()
    with ThreadPoolExecutor(1) as other, ours:
        other.submit(theirs.acquire).result()
        assert not theirs.acquire(blocking=False)
        assert succeeds_in_a_child(lambda: (ours.release(), theirs.acquire()))


def test_a_fork_waits_for_an_import_that_we_caused(tmp_path, monkeypatch):
    (tmp_path / "slow_import.py").write_text("import sys, time\nsys.import_has_begun.set()\ntime.sleep(0.5)\nwhole = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "import_has_begun", threading.Event(), raising=False)
    model = Net(lambda self, x: import_module("slow_import"))
    call = read_call(read_signature(model.forward), (torch.ones(1),), {}, torch.device("cpu"), ())
    with ThreadPoolExecutor(1) as other:
        other.submit(dry_run, model, call)
        assert sys.import_has_begun.wait(60)
        assert succeeds_in_a_child(lambda: import_module("slow_import").whole)
    del sys.modules["slow_import"]
