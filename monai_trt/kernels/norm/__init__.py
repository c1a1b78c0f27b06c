"""Instance and group norms in three kernels: the moments, from them a scale and a shift, and their application."""
