"""Defines the failures that reach the user as a message, and makes text safe to show."""

import re


def without_secrets(text: str) -> str:
    """Removes from each URI its password and its options, which may hold a token."""
    return re.sub(r"(\w://)(?:[^\s/]*:[^\s/]*@)?([^\s?]*)(?:\?[^\s'\"]*)?", r"\1\2", text)


def printable(text: str) -> str:
    """Puts a space in place of each control character, which a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


def last_line(error: BaseException) -> str:
    """Returns the cause from one of Ray's errors, whose message is a whole traceback."""
    return str(error).strip().rpartition("\n")[2]


class InputError(Exception):
    """The recipe, the command or a file has a mistake. The message names the key or the place."""

    def __str__(self) -> str:
        return without_secrets(super().__str__())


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
