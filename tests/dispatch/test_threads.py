import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from monai_trt import trt_compile
from monai_trt.reporting import Announcement
from tests.helpers import DEVICE, Net, assert_same, check, rand, record


def test_threads_build_once_and_get_their_own_results(tmp_path):
    args = {"precision": "fp32", "dynamic_batchsize": [1, 2, 4]}
    models = [trt_compile(Net().to(DEVICE).eval(), tmp_path / name, args) for name in "ab"]
    jobs = [(models[index % 2], rand(1 + index % 3, 4)) for index in range(400)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda job: job[0](job[1]), jobs))
    for (model, x), result in zip(jobs, results, strict=True):
        assert_same(result, model.orig_forward(x))
    assert [(record(model).builds, record(model).engine_calls) for model in models] == [(1, 200)] * 2


def test_another_thread_may_draw_random_numbers_during_a_build(hook):
    with ThreadPoolExecutor(1) as threads:
        building = threads.submit(check, hook(Net()), rand())
        while not wait([building], timeout=0.001).done:
            random.random()
    building.result()


def test_calls_leak_no_objects_and_a_deleted_model_frees_its_engine(hook):
    model, x = hook(Net(lambda self, x, scale: self.linear(x) * scale)), rand()
    check(model, x, 2.0)
    gc.collect()
    before = len(gc.get_objects())
    with torch.no_grad():
        for index in range(10_000):
            model(x, index / 7)
    gc.collect()
    assert len(gc.get_objects()) - before < 100

    engine, weight = weakref.ref(model._trt_compiler.engine), weakref.ref(model.linear.weight)
    del model
    gc.collect()
    assert engine() is None and weight() is None


def test_a_warm_call_does_not_wait_for_another_shapes_build(base):
    class Caller:
        def info(self, message):
            if isinstance(message, Announcement) and record(model).builds:
                results.append(threads.submit(model, x).result(timeout=60))

    model, x, results = Net().to(DEVICE).eval(), rand(), []
    expected = check(trt_compile(model, base, {"precision": "fp32"}, logger=Caller()), x)
    with ThreadPoolExecutor(1) as threads:
        model(rand(3, 4))
    assert len(results) == 2 and all(torch.equal(result, expected) for result in results)
