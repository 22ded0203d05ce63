"""Lets a command end in order when it is told to stop, even if all of its processes are told."""

import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
"""These come from Slurm, `ray job stop`, a machine's shutdown, or a terminal that is closed."""
SECONDS_TO_STOP = 60
"""A command has this long to store its checkpoints."""


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Turns a stop signal into `SystemExit`, unless the program handles or ignores it itself.

    A signal often comes twice, as from Slurm and from the job's script, so a repeat is ignored.
    """
    stopped_at = -math.inf

    def stop(number: int, _: object) -> None:
        nonlocal stopped_at
        if time.monotonic() - stopped_at > SECONDS_TO_STOP:
            stopped_at = time.monotonic()
            sys.exit(128 + number)

    with keeping_handlers():
        for number in _settable_signals():
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, stop)
        yield


@contextmanager
def keeping_handlers() -> Iterator[None]:
    """Afterwards restores the handlers of the stop signals."""
    handlers = {number: signal.getsignal(number) for number in _settable_signals()}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None:  # Python cannot restore one that a C library has set.
                signal.signal(number, handler)


@contextmanager
def blocking_signals() -> Iterator[None]:
    """Keeps Ctrl-C and the stop signals from a process that starts within, and its descendants.

    Unlike an ignored signal, a blocked one stays without effect if the process sets a handler.
    """
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, *STOP_SIGNALS])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _settable_signals() -> tuple[signal.Signals, ...]:
    return STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
