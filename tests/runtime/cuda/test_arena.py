import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from monai_trt.runtime.cuda.arena import Buffer, arrange


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 6), st.integers(0, 3)), max_size=12))
def test_buffers_that_are_in_use_together_never_overlap(items):
    buffers = [Buffer(size, first, first + steps) for size, first, steps in items]
    offsets, total = arrange(*buffers)
    for step in range(10):
        used = np.zeros(total, int)
        for buffer, offset in zip(buffers, offsets, strict=True):
            assert offset % 256 == 0 and offset + buffer.size <= total
            used[offset : offset + buffer.size] += buffer.first <= step <= buffer.last
        assert used.max(initial=0) <= 1


def test_buffers_in_a_row_share_memory():
    assert arrange(*(Buffer(1024, step, step + 1) for step in range(9)))[1] == 2048
