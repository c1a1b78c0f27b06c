"""The records of a plan: what was built, for which calls, and what a backend wants of a graph."""
