"""The commands that use a model."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import keblm_ray
from keblm_ray.cli.parameters import Words, argument, location, option
from keblm_ray.cli.terminal import logging_to
from keblm_ray.errors import InputError
from keblm_ray.linking.candidate import MAX_TOP

if TYPE_CHECKING:
    from keblm_ray.inference.spreadsheet import Link
    from keblm_ray.store import Location

ModelName = Annotated[str, argument("M", "A run, a model folder, or a Hugging Face encoder.")]
Pooling = Annotated[
    Literal["first", "mean"] | None,
    typer.Option(help="A text's vector: its first token's, or the mean of all."),
]
Device = Annotated[str | None, option("D", "Such as cpu or cuda:1. By default any GPU.")]


@logging_to()
def link(
    model: ModelName,
    dictionary: Annotated[
        str, option("PATH", "Any source with names, or ids and names in a file.")
    ],
    mentions: Annotated[
        Words, argument("[MENTION]...", "By default, the lines of standard input.")
    ] = None,
    format: Annotated[
        str | None, option("F", "The dictionary's, if its name does not tell.")
    ] = None,
    settings: Annotated[
        Words, option("KEY=VALUE", "A key of that format. May be repeated.", "--set")
    ] = None,
    top: Annotated[
        int | None, option("N", "By default 5 concepts, or 1 with --csv.", min=1, max=MAX_TOP)
    ] = None,
    csv: Annotated[str | None, option("FILE", "Link a column of this CSV or TSV file.")] = None,
    column: Annotated[str | None, option("NAME", "That column.")] = None,
    out: Annotated[str | None, option("FILE", "Where its copy goes. By default, printed.")] = None,
    pooling: Pooling = None,
    device: Device = None,
) -> None:
    """Find the concepts that mentions mean."""
    is_table, is_list = csv and column and not mentions, not (csv or column or out)
    if not (is_table or is_list):
        raise InputError("Give mentions, or else --csv with --column and perhaps --out.")
    if not (csv or mentions) and sys.stdin.isatty():
        print("Type a mention on each line, and end with Ctrl-D.", file=sys.stderr)
    from keblm_ray.config.parsing import override
    from keblm_ray.sources.dictionaries import name_source

    given = {"path": dictionary} | ({"format": format.lower()} if format else {})
    keys = override(given, settings or ())
    inputs = name_source(keys).inputs()
    top = top or (1 if csv else 5)

    def linker() -> "Link":
        loaded = keblm_ray.load(model, device=device)
        return partial(loaded.link, dictionary=keys, top=top, pooling=pooling)

    if csv and column:
        read = [location(csv), *chain(*inputs)]
        _link_column(linker, read[0], column, top, _target(out, *read) if out else None)
    else:
        _link_lines(linker(), mentions)


def embed(
    model: ModelName,
    file: Annotated[str, argument("FILE", "A text on each line.")],
    out: Annotated[str, option("VECTORS", "A .npy or .parquet file.")],
    pooling: Pooling = None,
    device: Device = None,
) -> None:
    """Write a vector for each line of a file."""
    from keblm_ray.inference.texts import in_blocks, lines_of
    from keblm_ray.inference.vector_files import writer_for

    source = location(file)
    target = _target(out, source)
    write = writer_for(target)
    rows = sum(1 for _ in lines_of(source))
    loaded = keblm_ray.load(model, device=device)
    blocks = ((own, loaded.embed(own, pooling=pooling)) for own in in_blocks(lines_of(source)))
    with target.writing() as stream:
        write(stream, blocks, rows, loaded.width)
    print(f"Wrote {rows:,} × {loaded.width} values to {target}.", file=sys.stderr)


@logging_to()
def predict(
    model: Annotated[str, argument("M", "The --out of a finetune.")],
    file: Annotated[str, argument("FILE", "On each line a text, or two with a tab. Or a table.")],
    column: Annotated[Words, option("NAME", "A table's column of texts. Twice for a pair.")] = None,
    device: Device = None,
) -> None:
    """Print a fine-tuned model's labels or spans, as JSON Lines."""
    from keblm_ray.inference.questions import answers_to
    from keblm_ray.inference.texts import existing

    source = existing(location(file))
    for answer in answers_to(source, column or (), keblm_ray.load(model, device=device)):
        print(json.dumps(answer))


def explain(
    model: Annotated[str, argument("M", "A run, or a model with adapters.")],
    text: Annotated[str, argument("TEXT")],
    device: Device = None,
) -> None:
    """Show how much the fusion drew on each adapter, by token and layer."""
    from keblm_ray.cli.terminal.answers import print_explanation

    explanation = keblm_ray.load(model, device=device).explain(text)
    if sys.stdout.isatty():
        print_explanation(explanation)
    else:
        print(json.dumps(asdict(explanation)))


def _target(out: str, *read: "Location") -> "Location":
    target = location(out)
    if str(target) in map(str, read):
        raise InputError("--out: it is a file that is read. Choose another.")
    if target.exists() and not target.is_file():
        raise InputError(f"--out: {target} is not a file.")
    return target


def _link_lines(link: "Link", mentions: list[str] | None) -> None:
    from keblm_ray.cli.terminal.answers import print_candidates
    from keblm_ray.inference.texts import in_blocks, lines_of_standard_input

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
    link = linker()
    link([])  # A faulty dictionary is an error before anything is written.
    if target:
        sheet.save(link, target)
        print(f"Wrote {target}.", file=sys.stderr)
    else:
        with open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as out:
            sheet.write(link, out)
