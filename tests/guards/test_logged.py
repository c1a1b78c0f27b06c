"""Which loads of `.step` go only into a message."""

import io
import logging
import sys
from types import SimpleNamespace

import pytest

from monai_trt.guards.bytecode import listing_of
from monai_trt.guards.logged import is_only_logged

STATEMENTS = {
    "print(self.step)": True,
    "print('at', self.step + 1, x.count(1), end='')": True,
    "log.debug('%s %d', x.copy(), self.step)": True,
    "self.log.debug(f'{self.step:04d}: {len(x)}')": True,
    "self.log.debug('%d %d' % (self.step, 2))": True,
    "logging.getLogger().debug(self.step)": False,
    "x.append(self.step)": False,
    "print(x.append(self.step))": False,
    "print(self.step.bit_length())": False,
    "print(y := self.step)": False,
    "print(self.step and x.pop())": False,
    "print(self.step, file=buffer)": False,
    "self.debug(self.step)": False,
    "(x.append if x else print)(self.step)": False,
    "print(1); y = self.step": False,
}


@pytest.mark.parametrize("statement", STATEMENTS)
def test_only_a_value_that_decides_nothing_counts_as_logged(statement):
    def ask():
        frame = sys._getframe(1)
        (index,) = (i for i, each in enumerate(listing_of(frame.f_code).instructions) if each.argval == "step")
        return is_only_logged(frame, index)

    names = {"log": (log := logging.getLogger("steps")), "logging": logging, "buffer": io.StringIO(), "ask": ask}
    exec(f"def forward(self, x):\n    {statement}\n    return ask()", names)
    assert names["forward"](SimpleNamespace(step=1, log=log, debug=[].append), [1]) == STATEMENTS[statement]
