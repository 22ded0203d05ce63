"""Users' text, where a terminal or a page shows it."""


def printable(text: str) -> str:
    """With a space for each control character, which a terminal would obey."""
    return "".join(each if each.isprintable() else " " for each in text)
