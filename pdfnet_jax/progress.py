"""Progress with a remaining time: a bar on a terminal, and periodic lines in a log file."""

import io
import sys
from collections.abc import Iterable

from tqdm import tqdm

_TERMINAL_DELAY_SECONDS = 2
_LOG_INTERVAL_SECONDS = 10
_LOG_FORMAT = "{desc}: {n_fmt}/{total_fmt} {unit}s, {elapsed} elapsed, {remaining} remaining"


def create_progress_bar(
    iterable: Iterable | None = None, *, description: str, unit: str, total: int | None = None
) -> tqdm:
    """Return a tqdm on stderr, which prints nothing for short work.

    Args:
        iterable: The items to count. Without it, call `update` on the result.
        description: The name of the work.
        unit: What is counted, as a singular noun.
        total: The number of items, if `iterable` has no length.
    """
    if sys.stderr.isatty():
        return tqdm(
            iterable, description, total, leave=False, unit=unit, delay=_TERMINAL_DELAY_SECONDS
        )
    return tqdm(
        iterable,
        description,
        total,
        leave=False,
        unit=unit,
        file=_LineWriter(),
        bar_format=_LOG_FORMAT,
        delay=_LOG_INTERVAL_SECONDS,
        mininterval=_LOG_INTERVAL_SECONDS,
        miniters=1,
        position=0,  # Any other position is reached with cursor movements.
    )


class _LineWriter(io.TextIOBase):
    """Writes each of tqdm's redraws to stderr as one line, without its carriage return."""

    def write(self, text: str) -> int:
        if line := text.strip():
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()
        return len(text)
