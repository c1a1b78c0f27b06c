import gc

import pytest
import torch
from torch import nn

from monai_trt import release, trt_compile
from tests.helpers import check, needs_gpu, output_of, rand, start_python

pytestmark = needs_gpu


def wide(channels):
    layers = [
        nn.Conv3d(1, channels, 3),
        nn.ReLU(),
        nn.Conv3d(channels, channels, 3),
        nn.ReLU(),
        nn.Conv3d(channels, 1, 3),
    ]
    return nn.Sequential(*layers).cuda().eval()


def peak_of(models, x):
    torch.cuda.reset_peak_memory_stats()
    with torch.no_grad():
        for model in models:
            model(x)
    return torch.cuda.max_memory_allocated()


def at_rest():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    return torch.cuda.memory_allocated()


@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_engines_share_scratch_memory_and_give_it_back(tmp_path, use_cuda_graph):
    x = rand(1, 1, 64, 64, 64)
    models = nn.ModuleList(wide(channels) for channels in (96, 112, 128))
    start = at_rest()
    alone = []
    for index, model in enumerate(models):
        check(trt_compile(model, tmp_path / str(index), {"use_cuda_graph": use_cuda_graph}), x, _tolerance=2e-2)
        alone.append(peak_of([model], x) - start)
        release(model)
    together = peak_of([*models, *models], x) - start
    assert min(alone) > 2**26 and together < 1.15 * max(alone)
    for model in models:
        check(model, x, _tolerance=2e-2)

    held = torch.cuda.memory_allocated()
    peak_of([models[0]] * 1000, x)
    assert torch.cuda.memory_allocated() == held
    release(models)
    assert at_rest() - start < 2**12


def test_under_a_cap_a_small_tensor_does_not_hold_a_large_block():
    """In a process of its own, since other tests leave split blocks."""
    code = """
        import os, pytest, torch
        from monai_trt.maisi.job.memory import capped, expandable_segments

        def gigabytes(count):
            return torch.empty(int(count * 1e9), dtype=torch.uint8, device="cuda")

        def small_between_large():
            with capped(gpu := torch.device("cuda", 0), 2 + 2.5), expandable_segments(gpu):
                gigabytes(1.5)
                return gigabytes(0.3), gigabytes(2)

        small_between_large()

        torch.cuda.empty_cache()
        gigabytes(1.5)
        earlier = gigabytes(0.01).fill_(7)  # cut from that block before the cap
        with pytest.raises(torch.OutOfMemoryError):  # and no error of CUDA's
            small_between_large()
        assert (earlier == 7).all()

        del earlier
        torch.cuda.empty_cache()
        os.environ["PYTORCH_ALLOC_CONF"] = "garbage_collection_threshold:0.9"  # which leaves the allocator alone
        with pytest.raises(torch.OutOfMemoryError):
            small_between_large()
        print("done")
    """
    assert output_of(start_python(code)) == "done"


def test_memory_that_is_reserved_up_to_the_cap_is_one_block_and_is_not_given_back():
    code = """
        import torch
        from monai_trt.maisi.job.memory import capped, expandable_segments, reserve_up_to_cap

        def retries_for(*gigabytes):
            before = torch.cuda.memory_stats()["num_alloc_retries"]
            for count in gigabytes:
                torch.empty(int(count * 1e9), dtype=torch.uint8, device="cuda")
            return torch.cuda.memory_stats()["num_alloc_retries"] - before

        with capped(gpu := torch.device("cuda", 0), 2 + 3), expandable_segments(gpu):
            assert retries_for(1.5, 2) == 1
            torch.cuda.empty_cache()
            gap, lasting = (torch.empty(size, dtype=torch.uint8, device=gpu) for size in (10**9, 10**7))
            del gap
            reserve_up_to_cap(gpu, 0.5e9)
            assert torch.cuda.memory_reserved() < 1.1e9
            reserve_up_to_cap(gpu, 2.4e9)
            assert torch.cuda.memory_allocated() < 2e7 and 2.5e9 < torch.cuda.memory_reserved() <= 3e9
            assert retries_for(1.5, 2, 2.4) == 0
        print("done")
    """
    assert output_of(start_python(code)) == "done"
