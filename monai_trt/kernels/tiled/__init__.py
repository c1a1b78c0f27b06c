"""Any convolution, dense or depthwise, in Triton kernels that need nothing beyond sm_80. They are chosen by timing."""
