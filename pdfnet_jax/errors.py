"""Exceptions for invalid input.

A message names a Python parameter in backticks, as in "invalid `min_area`: expected >= 0, got -1".
The command line replaces each such name with its own option, here --min-area.
"""


class InputError(ValueError):
    """Invalid input. The one-line message names the file, key or parameter, and the cause."""


class OutsideAOIError(InputError):
    """The area of interest (AOI) does not intersect the image."""


class OutputExistsError(InputError):
    """Writing an output would replace an existing file, and `overwrite` is not set."""
