"""Layer norms and RMS norms in one pass, with the sum before them."""
