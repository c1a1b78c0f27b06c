"""ONNX in, ONNX out: exact rewrites, the lowering of precision, and the split into stages."""
