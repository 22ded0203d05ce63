"""Most of the time to a first step goes into imports, in some twenty processes."""

import gc


def collect_garbage_rarely() -> None:
    """Importing transformers makes a great many objects that stay. Python scans them again and
    again, which is a sixth of the import's time, and later pauses one worker while all wait."""
    gc.set_threshold(100_000)
