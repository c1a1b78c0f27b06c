"""What each Triton kernel gets among its constants, as `S.await_previous_kernel`. common.cu says what it is for."""

import triton
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def on_hopper_and_later() -> None:
    """Waits for the kernel before this one, and lets the next be launched."""
    gdc_wait()
    gdc_launch_dependents()


@triton.jit
def before_hopper() -> None:
    """A kernel starts only once the one before it has ended."""
