"""From noise to an image or a mask: conditioning, the denoising steps and decoding."""
