"""Notices non-finite outputs of reduced-precision engines without leaving the GPU idle."""

import torch


class OverflowWatch:
    """A call's flag is read during the next call, after that call's own work is queued behind it."""

    def __init__(self) -> None:
        self._pending: tuple[torch.Tensor, torch.cuda.Event | None] | None = None

    def submit(self, outputs: list[torch.Tensor]) -> bool:
        """Flags these outputs on their device, and tells whether the last ones were non-finite."""
        floats = [output for output in outputs if output.is_floating_point() and output.device == outputs[0].device]
        if not floats or (floats[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        sums = [output.sum(dtype=torch.float32) for output in floats]  # one pass each, and no mask in memory
        total = sums[0] if len(sums) == 1 else torch.stack(sums).sum()
        copied = total.to("cpu", non_blocking=True)
        event = torch.cuda.current_stream(total.device).record_event() if total.is_cuda else None
        overflowed = self.collect()
        self._pending = copied, event
        return overflowed

    def collect(self) -> bool:
        if self._pending is None:
            return False
        (total, event), self._pending = self._pending, None
        if event is not None:
            event.synchronize()
        return not total.isfinite()
