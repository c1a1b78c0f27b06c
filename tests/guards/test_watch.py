"""Each way of writing into a dict, since the watch relies on Python's versions of dicts."""

import operator
from collections import OrderedDict

import pytest

from monai_trt.guards.watch import Watch


class Config:
    def __init__(self):
        self.low, self.high = 0, 1


def assign(config, value):
    config.high = value


WRITES = {
    "an attribute": lambda config, _: assign(config, 2),
    "setattr": lambda config, _: object.__setattr__(config, "high", True),
    "a new attribute": lambda config, _: setattr(config, "other", 1),
    "delattr": lambda config, _: delattr(config, "low"),
    "an item": lambda config, _: operator.setitem(vars(config), "low", 0.0),
    "another key": lambda config, _: vars(config).update(other=vars(config).pop("high")),
    "another dict": lambda config, _: setattr(config, "__dict__", {"low": 0, "high": 2}),
    "no dict": lambda config, _: delattr(config, "__dict__"),
    "another class": lambda config, _: setattr(config, "__class__", type("Other", (Config,), {})),
    "clear": lambda config, _: vars(config).clear(),
    "popitem": lambda config, _: vars(config).popitem(),
    "update of an empty one": lambda _, tables: tables[0].update({"a": 1}),
    "setdefault": lambda _, tables: tables[0].setdefault("a"),
    "the order": lambda _, tables: tables[1].move_to_end("a"),
}


@pytest.mark.parametrize("kind", WRITES)
def test_a_write_is_noticed_after_harmless_ones(kind):
    config, tables, watch = Config(), ({}, OrderedDict(a=1, b=1)), Watch()
    for table in (vars(config), *tables):
        watch.references(table), watch.keys(table)
    watch.references(config)
    for _ in range(200):  # after which Python runs the assignment on a faster path
        assign(config, 3), assign(config, 1)
        assert watch.is_current()
    WRITES[kind](config, tables)
    assert not watch.is_current() and not watch.is_current()
