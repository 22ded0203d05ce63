"""Trying a store again, with longer and longer waits, for `KEBLM_STORE_SECONDS`."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import tenacity

from keblm_ray.errors import StageError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

STORES = ("AWS Error", "google::cloud::Status", "Azure Error")
"""Only by these words does pyarrow tell a store's fault from a damaged file."""
REFUSALS = (
    *("ACCESS_DENIED", "INVALID_ACCESS_KEY_ID", "SIGNATURE_DOES_NOT_MATCH", "NO_SUCH_BUCKET"),
    *("PERMISSION_DENIED", "UNAUTHENTICATED", "NOT_FOUND", "NO_SUCH_KEY"),
)
"""Of S3 and of Google Cloud Storage. To ask again would only delay the message."""

_may_retry = ContextVar("may_retry", default=True)


@contextmanager
def without_retries() -> Iterator[None]:
    """In this thread, a store's first failure is then raised as an `OSError`."""
    earlier = _may_retry.set(False)
    try:
        yield
    finally:
        _may_retry.reset(earlier)


def retried_read(file: object, read: Callable[[], Result]) -> Result:
    return _retried(read, _may_pass, f"{file} could not be read")


def retried_write(file: object, write: Callable[[], None]) -> None:
    """Whatever the failure: someone may yet free the disk, and a write holds finished work."""
    problem = f"{file} could not be written"
    try:
        _retried(write, lambda error: isinstance(error, OSError), problem)
    except OSError as error:
        raise OSError(f"{problem}: {error}") from None


def is_store_fault(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and any(mark in str(error) for mark in STORES)


def _may_pass(error: BaseException) -> bool:
    return is_store_fault(error) and not any(mark in str(error) for mark in REFUSALS)


def _retried(
    action: Callable[[], Result], may_pass: Callable[[BaseException], bool], problem: str
) -> Result:
    if not _may_retry.get():
        return action()
    seconds = float(os.environ.get("KEBLM_STORE_SECONDS", 120))

    def warn_once(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 2 and state.outcome:  # One failure in a while is usual.
            log.warning("%s, and is tried again: %s", problem, state.outcome.exception())

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        wait=tenacity.wait_exponential(multiplier=0.25, max=10) + tenacity.wait_random(0, 0.25),
        stop=tenacity.stop_after_delay(seconds),
        before_sleep=warn_once,
    )
    try:
        with without_retries():  # The action may itself use the store.
            return retrying(action)
    except tenacity.RetryError as error:
        cause = error.last_attempt.exception()
        raise StageError(f"{problem} in {seconds:g} s of trying: {cause}") from None
