"""The locks that calls take."""

import threading

Lock = threading.RLock
