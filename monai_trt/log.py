"""Messages about one hooked module."""

import logging
import os
from typing import Any


class Log:
    def __init__(self, logger: Any, base_path: str) -> None:
        self._logger = logger or logging.getLogger("monai_trt")
        self._label = os.path.basename(base_path)
        self._said: set[object] = set()

    def info(self, message: str) -> None:
        self._logger.info(f"{self._label}: {message}")

    def warning(self, message: str) -> None:
        self._logger.warning(f"{self._label}: {message}")

    def note_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.info(message)

    def warn_once(self, message: str, topic: object = None) -> None:
        """`topic` groups messages that differ only in their details."""
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            self.warning(message)
