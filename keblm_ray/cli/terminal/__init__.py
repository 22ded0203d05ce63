"""What the commands show. Results go to standard output, and all else to standard error."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def logging_to(handler: logging.Handler | None = None, level: int = logging.INFO) -> Iterator[None]:
    """Shows our own log messages, by default on standard error."""
    logger, handler = logging.getLogger("keblm_ray"), handler or logging.StreamHandler()
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
