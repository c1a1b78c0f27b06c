"""`monai-trt bench`: our speed, error and memory beside those of the peers."""
