"""CUDA graphs: of a whole engine if `use_cuda_graph` asks for one, and of a chain's inner steps."""
