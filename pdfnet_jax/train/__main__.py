"""The entry point of `python -m pdfnet_jax.train`, which is the same as `pdfnet train`."""

import sys

from pdfnet_jax.cli import main

sys.exit(main(["train", *sys.argv[1:]]))
