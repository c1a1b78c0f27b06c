"""Linear layers, in a Triton kernel with what follows them, or in cuBLAS."""
