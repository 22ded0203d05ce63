"""Defines the failures that reach the user as a message, and makes text safe to show."""

import logging
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

log = logging.getLogger(__name__)

GIVEN = "given"
"""The copy of a program's table is `given/HASH/NAME.parquet`, where the hash is of its content."""
GIVEN_COPY = re.compile(rf"/{GIVEN}/([0-9a-f]{{64}})/([\w-]+)\.parquet")


def without_secrets(text: str) -> str:
    """Removes from each URI its password and its options, which may hold a token.

    In a web address, a user's name alone may be a token too.
    """
    text = re.sub(r"(?i)(https?://)[^\s/?]*@", r"\1", text)
    return re.sub(r"(\w://)(?:[^\s/]*:[^\s/]*@)?([^\s?]*)(?:\?[^\s'\"]*)?", r"\1\2", text)


def naming_tables(text: str) -> str:
    """Calls each table by its name, since the program that gave it knows nothing of its copy."""
    if not GIVEN_COPY.search(text):
        return text
    return re.sub(rf"(?<!\S)(?:\w+:/)?/(?:(?! /).)*?{GIVEN_COPY.pattern}", r"the table \2", text)


def printable(text: str) -> str:
    """Puts a space in place of each control character, which a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


def last_line(error: BaseException) -> str:
    """Returns the cause from one of Ray's errors, whose message is a whole traceback."""
    return str(error).strip().rpartition("\n")[2]


class InputError(Exception):
    """The recipe, the command or a file has a mistake. The message names the key or the place."""

    def __str__(self) -> str:
        return naming_tables(without_secrets(super().__str__()))


class StageError(Exception):
    """A stage could not finish, or a store went on refusing a write. Finished work is kept."""


class DamageError(InputError):
    """A file that keblm-ray stored is no longer what it was."""

    def __init__(self, file: object, advice: str = "") -> None:
        super().__init__(str(file), advice)

    def __str__(self) -> str:
        return "{} is missing or damaged. {}".format(*self.args).strip()


class GpuMemoryError(StageError):
    """A forward and backward pass over `examples` examples did not fit in the GPU's memory."""

    def __init__(self, examples: int) -> None:
        super().__init__(examples)
        self.examples = examples

    def __str__(self) -> str:
        if self.examples > 1:
            return f"its GPU ran out of memory with {self.examples:,} examples in a pass."
        return (
            "its GPU has too little memory for one example. Set activation_checkpointing, "
            "lower max_length, or end what else uses that GPU."
        )


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Turns a mistake, or a file that cannot be read, into an `InputError` that names the key."""
    try:
        yield
    except (InputError, OSError) as error:
        raise InputError(f"{key}: {error}") from None


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """Goes by the words, since torch, CUDA, cuBLAS and NCCL each raise an error of another type."""
    words = re.search("out of memory|_STATUS_ALLOC_FAILED", str(error))
    return isinstance(error, RuntimeError) and bool(words)


@contextmanager
def on_out_of_memory(replacement: StageError) -> Iterator[None]:
    """Raises `replacement` if the GPU runs out of memory.

    After a `GpuMemoryError`, the supervisor restarts the stage with smaller passes. Any other
    `StageError` ends it, since the same attempt would fail in the same way.
    """
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_gpu_memory(error):
            raise
        log.debug(error)
        raise replacement from None


def needs_gpu_memory(purpose: str) -> AbstractContextManager[None]:
    """Ends the work if the GPU runs out of memory where smaller passes would not help."""
    advice = "End what else uses that GPU, or take a larger GPU or a smaller backbone."
    return on_out_of_memory(StageError(f"the GPU has too little memory {purpose}. {advice}"))
