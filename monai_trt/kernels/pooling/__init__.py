"""Max and average pooling after a kernel of ours, where an engine would be built for that alone."""
