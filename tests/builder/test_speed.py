from itertools import chain, cycle, repeat

import pytest

from monai_trt.builder.speed import speed_of


def timing(*first, then):
    return chain(first, cycle(then)).__next__


@pytest.mark.parametrize(
    ("pytorch", "expected"),
    [
        (timing(then=[0.0133, 0.0140]), 3.3),
        (timing(0.07, 0.04, 0.09, then=[0.0133]), 3.3),  # the machine was busy for a moment
        (timing(0.2, then=[0.0133]), 3.3),
        (timing(then=[0.038, 0.071, 0.055, 0.09]), None),  # it stays busy, so even the best run is too slow
        (timing(then=[2.0]), 500),
    ],
)
def test_a_speedup_is_given_only_if_its_times_are_steady(pytorch, expected):
    assert speed_of(pytorch, timing(0.009, then=[0.004])).speedup == expected


def test_a_slow_network_runs_once():
    assert speed_of(iter([2.0]).__next__, repeat(0.5).__next__).speedup == 4
