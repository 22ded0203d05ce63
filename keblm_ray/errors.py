"""The failures that reach the user as a message instead of a traceback."""


class InputError(Exception):
    """A mistake in the recipe, the command or a file. The message names the key or the place."""


class StageError(Exception):
    """A stage could not finish. What other stages finished is kept."""


class StoreError(StageError):
    """A disk or an object store has gone on refusing a write."""
