"""The failures that reach the user as a message instead of a traceback."""


class InputError(Exception):
    """A mistake in the recipe, the command or a file. The message names the key or the place."""


class StageError(Exception):
    """A stage could not finish, or a store went on refusing a write. Finished work is kept."""
