"""Runs the `pdfnet` command."""

import sys

from pdfnet_jax.cli import main

sys.exit(main())
