"""From a call to a plan that passes verification."""
