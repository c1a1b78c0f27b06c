"""CUDA graphs, of those steps of a chain that touch only its scratch memory."""
