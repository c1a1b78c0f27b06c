"""GPU kernels of our own. Each folder has a matcher, settings and a source; `partition` cuts a graph at them."""
