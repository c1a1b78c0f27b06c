"""From a module and a call to an ONNX graph, with no forward pass on real data.

`probe` learns what the call returns and whether an engine can stand in for it, and `capture` exports it in fp32.
"""
