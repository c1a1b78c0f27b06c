"""The name under which pickles of release 0.1.0 look for `Status`."""

from monai_trt.reporting import Status

__all__ = ["Status"]
