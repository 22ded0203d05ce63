"""The commands that use a model."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from keblm_ray.errors import InputError
from keblm_ray.inference.answers import MAX_TOP

if TYPE_CHECKING:
    from keblm_ray.inference.model import Model
    from keblm_ray.inference.spreadsheet import Link
    from keblm_ray.storage import Location

ModelName = Annotated[
    str,
    typer.Argument(metavar="M", help="A run, a model folder, or a Hugging Face encoder."),
]
Pooling = Annotated[
    Literal["first", "mean"] | None,
    typer.Option(help="A text's vector: its first token's, or the mean of all."),
]
Device = Annotated[
    str | None, typer.Option(metavar="D", help="Such as cpu or cuda:1. By default any GPU.")
]


@contextmanager
def _showing_notes() -> Iterator[None]:
    """These commands keep no log, so our messages go to standard error."""
    logger = logging.getLogger("keblm_ray")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler := logging.StreamHandler())
    try:
        yield
    finally:
        logger.removeHandler(handler)


@_showing_notes()
def link(
    model: ModelName,
    dictionary: Annotated[
        str, typer.Option(metavar="PATH", help="Any source with names, or ids and names in a file.")
    ],
    mentions: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MENTION]...", help="By default, the lines of standard input."),
    ] = None,
    format: Annotated[
        str | None, typer.Option(metavar="F", help="The dictionary's, if its name does not tell.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A key of that format. May be repeated."),
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=MAX_TOP, help="By default 5 concepts, or 1 with --csv."
        ),
    ] = None,
    csv: Annotated[
        str | None, typer.Option(metavar="FILE", help="Link a column of this CSV or TSV file.")
    ] = None,
    column: Annotated[str | None, typer.Option(metavar="NAME", help="That column.")] = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Where its copy goes. By default, printed.")
    ] = None,
    pooling: Pooling = None,
    device: Device = None,
) -> None:
    """Find the concepts that mentions mean."""
    if (mentions or not column) if csv else (column or out):
        raise InputError("Give mentions, or else --csv with --column and perhaps --out.")
    if not (csv or mentions) and sys.stdin.isatty():
        print("Type a mention on each line, and end with Ctrl-D.", file=sys.stderr)
    from keblm_ray.parsing import override
    from keblm_ray.storage import Location
    from keblm_ray.tasks.name_sources import name_source

    given = {"path": dictionary} | ({"format": format.lower()} if format else {})
    inputs = name_source(keys := override(given, settings or ())).inputs()
    top = top or (1 if csv else 5)

    def linker() -> "Link":
        return partial(_load(model, device).link, dictionary=keys, top=top, pooling=pooling)

    if csv and column:
        read = [Location.of(csv), *chain(*inputs)]
        _link_column(linker, read[0], column, top, _target(out, *read) if out else None)
    else:
        _link_lines(linker(), mentions)


def embed(
    model: ModelName,
    file: Annotated[str, typer.Argument(metavar="FILE", help="A text on each line.")],
    out: Annotated[str, typer.Option(metavar="VECTORS", help="A .npy or .parquet file.")],
    pooling: Pooling = None,
    device: Device = None,
) -> None:
    """Write a vector for each line of a file."""
    from keblm_ray.inference.texts import in_blocks, lines_of
    from keblm_ray.inference.vector_files import writer_for
    from keblm_ray.storage import Location

    write = writer_for(target := _target(out, source := Location.of(file)))
    rows = sum(1 for _ in lines_of(source))
    loaded = _load(model, device)
    blocks = ((own, loaded.embed(own, pooling=pooling)) for own in in_blocks(lines_of(source)))
    with target.writing() as stream:
        write(stream, blocks, rows, loaded.width)
    print(f"Wrote {rows:,} × {loaded.width} values to {target}.", file=sys.stderr)


@_showing_notes()
def predict(
    model: Annotated[str, typer.Argument(metavar="M", help="The --out of a finetune.")],
    file: Annotated[
        str,
        typer.Argument(metavar="FILE", help="On each line a text, or two with a tab. Or a table."),
    ],
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A table's column of texts. Twice for a pair."),
    ] = None,
    device: Device = None,
) -> None:
    """Print a fine-tuned model's labels or spans, as JSON Lines."""
    from keblm_ray.inference.questions import answers_to
    from keblm_ray.inference.texts import existing
    from keblm_ray.storage import Location

    source = existing(Location.of(file))
    for answer in answers_to(source, column or (), _load(model, device)):
        print(json.dumps(answer))


def explain(
    model: Annotated[str, typer.Argument(metavar="M", help="A run, or a model with adapters.")],
    text: Annotated[str, typer.Argument(metavar="TEXT")],
    device: Device = None,
) -> None:
    """Show how much the fusion drew on each adapter, by token and layer."""
    from keblm_ray.terminal.answers import print_explanation

    explanation = _load(model, device).explain(text)
    if sys.stdout.isatty():
        print_explanation(explanation)
    else:
        print(json.dumps(asdict(explanation)))


def _load(name: str, device: str | None) -> "Model":
    from keblm_ray.inference.model import load

    return load(name, device=device)


def _target(out: str, *read: "Location") -> "Location":
    from keblm_ray.storage import Location

    target = Location.of(out)
    if str(target) in map(str, read):
        raise InputError("--out: it is a file that is read. Choose another.")
    if target.exists() and not target.is_file():
        raise InputError(f"--out: {target} is not a file.")
    return target


def _link_lines(link: "Link", mentions: list[str] | None) -> None:
    from keblm_ray.inference.texts import in_blocks, lines_of_standard_input
    from keblm_ray.terminal.answers import print_candidates

    link([])  # A faulty dictionary is an error even with nothing to link.
    lines = mentions or lines_of_standard_input()
    is_typed = not mentions and sys.stdin.isatty()
    for block in ([line] for line in lines) if is_typed else in_blocks(lines):
        answers = zip(block, link(block), strict=True)
        if sys.stdout.isatty():
            print_candidates(answers)
            continue
        for mention, found in answers:
            print(json.dumps({"mention": mention, "candidates": list(map(asdict, found))}))
        sys.stdout.flush()


def _link_column(
    linker: Callable[[], "Link"], csv: "Location", column: str, top: int, target: "Location | None"
) -> None:
    from keblm_ray.inference.spreadsheet import Spreadsheet

    if target and not target.name.lower().endswith((".csv", ".tsv", ".txt")):
        raise InputError("--out: its name should end in .csv, .tsv or .txt.")
    sheet = Spreadsheet(csv, column, top)
    (link := linker())([])
    if target:
        sheet.save(link, target)
        print(f"Wrote {target}.", file=sys.stderr)
    else:
        with open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as out:
            sheet.write(link, out)
