"""Feeds a loaded plan, and turns its outputs into the result of forward()."""
