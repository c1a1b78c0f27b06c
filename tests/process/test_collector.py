"""A build leaves the garbage collector as the program has set it."""

import gc

import pytest

from monai_trt.process.collector import collecting_rarely


@pytest.fixture(autouse=True)
def thresholds():
    before = gc.get_threshold()
    yield before
    gc.set_threshold(*before)


def test_the_threshold_is_raised_only_within_the_block(thresholds):
    with pytest.raises(KeyError), collecting_rarely():
        with collecting_rarely():
            pass
        assert gc.get_threshold()[0] > thresholds[0]
        raise KeyError
    assert gc.get_threshold() == thresholds


def test_the_programs_own_threshold_stays():
    with collecting_rarely():
        gc.set_threshold(0)
    with collecting_rarely():
        assert gc.get_threshold()[0] == 0
    assert gc.get_threshold()[0] == 0
