"""Casts and changes of layout at a chain's edges. An engine for one would have to be compiled at each new size."""
