"""MONAI bundles: the handler, `install()`, and what `monai-trt run` and `monai-trt build` add to a workflow."""
