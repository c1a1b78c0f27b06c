"""A 3D convolution in one kernel with the norm and activation before it, and the sum and moments after it."""
