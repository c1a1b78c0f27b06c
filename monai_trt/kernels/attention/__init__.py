"""Attention in fp16 and bf16, in kernels of ours or of torch's.

`pattern` finds it in a graph, `operands` and `bias` work out where its tensors lie, `ways` lists what can compute it,
and `matcher` races those. Triton compiles our kernels, which then run without Triton.
"""
