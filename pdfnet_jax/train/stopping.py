"""Graceful shutdown on preemption (SIGTERM), Ctrl-C (SIGINT) or a time limit."""

import enum
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import jax


class StopReason(enum.IntEnum):
    """A reason to stop early, in order of priority. All processes act on the maximum."""

    NONE = 0
    TIME_LIMIT = 1
    SIGINT = 2
    SIGTERM = 3

    @property
    def exit_status(self) -> int:
        """128 plus the signal number, as shells and schedulers expect, or 0 without a signal."""
        return 128 + signal.Signals[self.name] if self > StopReason.TIME_LIMIT else 0

    def reraise_signal(self) -> None:
        """Raise `KeyboardInterrupt` for SIGINT or `SystemExit` for SIGTERM."""
        if self == StopReason.SIGINT:
            raise KeyboardInterrupt
        if self == StopReason.SIGTERM:
            raise SystemExit(self.exit_status)


class StopRequests:
    """The deadline of this process, and the signals that it has received.

    Args:
        timeout_seconds: The time limit.
        owns_process: Whether a second Ctrl-C kills the process. Unlike `KeyboardInterrupt`, that
            does not wait for XLA or other hosts, but it would kill a notebook's kernel.

    Attributes:
        has_progress: Whether a training step has run, so that there is state to save.
        received_signal: The highest-priority signal received.
    """

    def __init__(self, timeout_seconds: float = math.inf, *, owns_process: bool = False) -> None:
        self.has_progress = False
        self.received_signal = StopReason.NONE
        self._deadline = time.monotonic() + timeout_seconds
        self._second_sigint_handler = signal.SIG_DFL if owns_process else signal.default_int_handler

    @property
    def reason(self) -> StopReason:
        """The current reason to stop, or `StopReason.NONE`."""
        return self.received_signal or StopReason(time.monotonic() > self._deadline)

    @contextmanager
    def catch_signals(self) -> Iterator[None]:
        """Handle SIGINT and SIGTERM within the context, if this is the main thread."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for signal_number in (signal.SIGINT, signal.SIGTERM):
                    # An ignored signal, such as SIGINT in a background job, stays ignored.
                    if signal.getsignal(signal_number) != signal.SIG_IGN:
                        previous_handler = signal.signal(signal_number, self._handle_signal)
                        stack.callback(signal.signal, signal_number, previous_handler)
            yield

    def _handle_signal(self, signal_number: int, _frame: object) -> None:
        self.received_signal = max(
            self.received_signal, StopReason[signal.Signals(signal_number).name]
        )
        if not self.has_progress and jax.process_count() == 1:
            # There is no state to save, and no other process to notify.
            self.received_signal.reraise_signal()
        if signal_number == signal.SIGINT:
            signal.signal(signal.SIGINT, self._second_sigint_handler)
            # The signal may have interrupted a write to `sys.stderr`, which is not reentrant.
            os.write(2, b"\nSaving and stopping; press Ctrl-C again to stop immediately\n")
