"""What running a plan needs of CUDA. It knows nothing of TensorRT."""
