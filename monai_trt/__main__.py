"""`python -m monai_trt`."""

import sys

from monai_trt.cli import main

if __name__ == "__main__":
    sys.exit(main())
