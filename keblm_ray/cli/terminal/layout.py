"""The look of every table."""

from rich import box
from rich.console import Console
from rich.table import Column, Table


def new_table(words: list[str], numbers: list[str]) -> Table:
    columns = [Column(header, overflow="fold") for header in words]
    columns += [Column(header, justify="right", overflow="fold") for header in numbers]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def print_table(table: Table) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200  # A log has no margin to fold at.
    with console.capture() as drawn:
        console.print(table)
    print(drawn.get().encode(console.encoding, "replace").decode(console.encoding), end="")
