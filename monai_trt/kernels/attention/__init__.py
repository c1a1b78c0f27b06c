"""Large unmasked attention in fp16. Triton compiles its kernel, which then runs without Triton."""
