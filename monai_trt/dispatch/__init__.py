"""Which runner answers a call."""
