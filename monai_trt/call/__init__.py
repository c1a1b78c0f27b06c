"""One call of forward(): its flat inputs, and the shapes and values that a plan admits."""
