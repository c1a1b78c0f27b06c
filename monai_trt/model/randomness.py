"""The state of Python's and NumPy's global generators, which a forward() may draw from."""

import random

import numpy as np


class GlobalRandomState:
    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state(legacy=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GlobalRandomState) and (self._python, repr(self._numpy)) == (
            other._python,
            repr(other._numpy),
        )

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
