"""What each of a run's twenty processes should do before it imports the large libraries."""

import gc
import os


def collect_garbage_rarely() -> None:
    """Importing transformers makes a great many objects that stay. Python scans them again and
    again, which is a sixth of the import's time, and later pauses one worker while all wait."""
    gc.set_threshold(100_000)


def let_idle_threads_sleep() -> None:
    """On Linux, a thread of torch's that waits for another keeps its core busy for milliseconds.
    If any process has taken the other's core, as Ray's often do, both then stand still."""
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
