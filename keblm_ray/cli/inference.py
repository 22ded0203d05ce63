"""Defines the commands that use a model: to embed, predict, link, map, explain and export."""

import json
import re
import sys
from collections import Counter
from dataclasses import asdict
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from keblm_ray.cli.output import logging_to, print_candidates, print_explanation, print_note
from keblm_ray.cli.parameters import Words, argument, location, option
from keblm_ray.errors import InputError
from keblm_ray.linking.candidate import ACCEPT_AT, MAX_TOP

if TYPE_CHECKING:
    from keblm_ray.inference.batch_inference import InferenceJob, LinkMentions, Predictor
    from keblm_ray.sources.reading.files import InputFile
    from keblm_ray.store import Location

ModelName = Annotated[str, argument("M", "A run, a model folder, or a Hugging Face encoder.")]
Pooling = Annotated[
    Literal["first", "mean"] | None,
    typer.Option(help="A text's vector: its first token's, or the mean. By default M's own."),
]
Device = Annotated[
    str | None, option("D", "Such as cpu, cuda:1 or mps. By default any NVIDIA GPU.")
]
Precision = Annotated[
    Literal["fp32", "bf16", "fp16", "auto"],
    typer.Option(help="Half precision is faster on a GPU. auto picks one for the device."),
]
CorpusPath = Annotated[
    str | None, option("PATH", "A folder or glob of text, tables or PubMed, answered on Ray.")
]
CorpusOut = Annotated[str | None, option("DIR", "With --corpus, the folder for its Parquet files.")]
IdColumn = Annotated[
    str | None, option("NAME", "A table's column of ids. By default id or doc_id.")
]
Dictionary = Annotated[
    Words, option("PATH", "Any source with names. Several merge. By default, the one that M kept.")
]
Format = Annotated[str | None, option("F", "The dictionary's, if its name does not tell.")]
Keys = Annotated[Words, option("KEY=VALUE", "A key of that format. May be repeated.", "--set")]
AcceptAt = Annotated[
    float | None, option("P", f"The precision wanted of what is accepted. By default {ACCEPT_AT}.")
]


@logging_to()
def link(
    model: ModelName,
    mentions: Annotated[
        Words, argument("[MENTION]...", "By default, the lines of standard input.")
    ] = None,
    dictionary: Dictionary = None,
    format: Format = None,
    settings: Keys = None,
    top: Annotated[
        int | None, option("N", "By default 5 concepts, or 1 with --csv.", min=1, max=MAX_TOP)
    ] = None,
    decide: Annotated[
        bool, typer.Option("--decide", help="Add a confidence, and accept, review or none.")
    ] = False,
    accept_at: AcceptAt = None,
    csv: Annotated[
        str | None, option("FILE", "Link a column of this CSV, TSV or .xlsx file.")
    ] = None,
    corpus: CorpusPath = None,
    column: Annotated[str | None, option("NAME", "The column of --csv or --corpus.")] = None,
    id_column: IdColumn = None,
    sheet: Annotated[str | None, option("NAME", "Its sheet, if several have it.")] = None,
    out: Annotated[
        str | None,
        option("FILE", "The copy of --csv, by default printed. With --corpus, a folder."),
    ] = None,
    pooling: Pooling = None,
    device: Device = None,
    precision: Precision = "fp32",
) -> None:
    """Find the concepts that mentions mean."""
    is_table, is_list = csv and column and not mentions, not (csv or column or sheet or out)
    if corpus and (mentions or csv or sheet or not out):
        raise InputError("--corpus needs --out, and takes no mentions, --csv or --sheet.")
    if not (corpus or is_table or is_list):
        raise InputError("Give mentions, or else --csv with --column and perhaps --out.")
    if not corpus:
        _refuse_without_corpus(id_column=id_column)
    if not (corpus or csv or mentions) and sys.stdin.isatty():
        print_note("Type a mention on each line, and end with Ctrl-D.")
    wanted = _checked_accept_at(accept_at) if decide or accept_at is not None else None
    keys, read = _dictionaries(dictionary, format, settings)

    from keblm_ray.inference.batch_inference import LinkMentions

    top = top or (1 if csv else 5)
    job = LinkMentions(model, precision, top, pooling, wanted, dictionaries=keys or None)
    if corpus and out:
        _run_job(job, None, corpus, out, column, id_column, device)
    elif csv and column:
        file = _input_file(csv)
        target = _output_file(out, file.location, *read) if out else None
        _link_column(job, file, column, sheet, target, device)
    else:
        _link_lines(job.start(device), mentions)


@logging_to()
def annotate(
    model: ModelName,
    tagger: Annotated[str, option("T", "The --out of a finetune for tagging.")],
    file: Annotated[
        str | None, argument("[FILE]", "A text on each line, a table, or PubTator abstracts.")
    ] = None,
    corpus: CorpusPath = None,
    out: CorpusOut = None,
    dictionary: Dictionary = None,
    format: Format = None,
    settings: Keys = None,
    column: Annotated[str | None, option("NAME", "A table's column of texts.")] = None,
    id_column: IdColumn = None,
    accept_at: AcceptAt = None,
    device: Device = None,
    precision: Precision = "fp32",
) -> None:
    """Find the mentions in documents, and their concepts. Prints JSON Lines."""
    _require_one_input(file, corpus, out)
    wanted = _checked_accept_at(accept_at)
    keys, _ = _dictionaries(dictionary, format, settings)

    from keblm_ray.inference.batch_inference import Annotate

    job = Annotate(model, precision, wanted, tagger=tagger, dictionaries=keys or None)
    _run_job(job, file, corpus, out, column, id_column, device)


@logging_to()
def map_(
    model: ModelName,
    source: Annotated[str, argument("SOURCE", "The vocabulary to map: any source with names.")],
    out: Annotated[str, option("FILE", "The mapping, as F.sssom.tsv.")],
    dictionary: Annotated[list[str], option("PATH", "The vocabulary to map to. Several merge.")],
    format: Format = None,
    settings: Keys = None,
    source_settings: Annotated[
        Words, option("KEY=VALUE", "A key of SOURCE, such as format=umls.", "--source-set")
    ] = None,
    accept_at: AcceptAt = None,
    device: Device = None,
) -> None:
    """Map each term of one vocabulary to a concept of another, and write SSSOM."""
    from keblm_ray.inference.mapping import map_vocabulary
    from keblm_ray.inference.model import load

    wanted = _checked_accept_at(accept_at)
    keys, read = _dictionaries(dictionary, format, settings)
    [source_keys], source_files = _dictionaries([source], None, source_settings, "SOURCE")
    target = _output_file(out, *read, *source_files)
    if not target.name.lower().endswith(".tsv"):
        raise InputError("--out: its name should end in .sssom.tsv.")
    decisions = map_vocabulary(load(model, device=device), source_keys, keys, wanted, target)
    print_note(f"Wrote {target}. {_describe_decisions(decisions)}")


@logging_to()
def embed(
    model: ModelName,
    out: Annotated[str, option("VECTORS", "A .npy or .parquet file. With --corpus, a folder.")],
    file: Annotated[str | None, argument("[FILE]", "A text on each line.")] = None,
    corpus: CorpusPath = None,
    column: Annotated[str | None, option("NAME", "The corpus's column of texts.")] = None,
    id_column: IdColumn = None,
    pooling: Pooling = None,
    device: Device = None,
    precision: Precision = "fp32",
) -> None:
    """Write a vector for each line of a file, or for each text of a corpus."""
    _require_one_input(file, corpus, out)

    from keblm_ray.inference.batch_inference import Embed, embed_file

    job = Embed(model, precision, pooling)
    if corpus:
        _run_job(job, None, corpus, out, column, id_column, device)
    elif file:
        _refuse_without_corpus(column=column, id_column=id_column)
        source = _input_file(file)
        target = _output_file(out, source.location)
        rows, width = embed_file(job, source, target, device)
        print_note(f"Wrote {rows:,} × {width} values to {target}.")


@logging_to()
def predict(
    model: Annotated[str, argument("M", "The --out of a finetune.")],
    file: Annotated[
        str | None, argument("[FILE]", "On each line a text, or two with a tab. Or a table.")
    ] = None,
    corpus: CorpusPath = None,
    out: CorpusOut = None,
    column: Annotated[Words, option("NAME", "A table's column of texts. Twice for a pair.")] = None,
    id_column: IdColumn = None,
    device: Device = None,
    precision: Precision = "fp32",
) -> None:
    """Print a fine-tuned model's labels or spans, as JSON Lines."""
    _require_one_input(file, corpus, out)

    from keblm_ray.inference.batch_inference import Predict

    _run_job(Predict(model, precision), file, corpus, out, column, id_column, device)


def explain(
    model: Annotated[str, argument("M", "A run, or a model with adapters.")],
    text: Annotated[str, argument("TEXT")],
    device: Device = None,
) -> None:
    """Show how much the fusion drew on each adapter, by token and layer."""
    from keblm_ray.inference.model import load

    explanation = load(model, device=device).explain(text)
    if sys.stdout.isatty():
        print_explanation(explanation)
    else:
        print(json.dumps(asdict(explanation)))


@logging_to()
def export(
    model: ModelName,
    out: Annotated[str, option("DIR", "A new or empty folder.")],
    int8: Annotated[bool, typer.Option("--int8", help="Also write a quantized graph.")] = False,
) -> None:
    """Write a folder for transformers, sentence-transformers and ONNX Runtime."""
    from keblm_ray.inference.model import empty_folder, load

    folder = empty_folder(location(out).uri)
    load(model, device="cpu").export(folder.uri, int8=int8)
    print_note(f"Wrote {folder}. Its README.md has the lines that load it.")


def _run_job(
    job: "InferenceJob",
    file: str | None,
    corpus: str | None,
    out: str | None,
    column: str | Words,
    id_column: str | None,
    device: str | None,
) -> None:
    """Predicts a corpus on Ray into `out`, or else prints the predictions for one file."""
    from keblm_ray.inference.texts import Columns

    columns = Columns([column] if isinstance(column, str) else column or [], id_column)
    if corpus and out:
        from keblm_ray.cli.progress import quiet_console
        from keblm_ray.inference.ray_inference import predict_corpus

        rows = predict_corpus(job, location(corpus), columns, location(out), device, quiet_console)
        print_note(f"{location(out)} has the answers for {rows:,} rows.")
    elif file:
        _refuse_without_corpus(out=out)
        for record in job.predict_file(_input_file(file), columns, device):
            print(json.dumps(record))


def _link_lines(predictor: "Predictor", mentions: list[str] | None) -> None:
    from keblm_ray.inference.texts import in_batches, read_standard_input

    lines = mentions or read_standard_input()
    is_typed = not mentions and sys.stdin.isatty()
    for batch in ([line] for line in lines) if is_typed else in_batches(lines):
        if not mentions and any(re.match(r'\{"\w+": ', line) for line in batch):
            raise InputError("Standard input is JSON. To link a tagger's spans, use `annotate`.")
        links = list(zip(batch, predictor.predict(batch), strict=True))
        if sys.stdout.isatty():
            print_candidates(links)
        else:
            for mention, found in links:
                print(json.dumps(predictor.job.fields(mention, found)))
            sys.stdout.flush()


def _link_column(
    job: "LinkMentions",
    file: "InputFile",
    column: str,
    sheet_name: str | None,
    target: "Location | None",
    device: str | None,
) -> None:
    from keblm_ray.inference.spreadsheet import Spreadsheet

    if target and not target.name.lower().endswith((".csv", ".tsv", ".txt", ".xlsx")):
        raise InputError("--out: its name should end in .csv, .tsv, .txt or .xlsx.")
    sheet = Spreadsheet(file, column, job.top, job.accept_at is not None, sheet_name)
    link_batch = job.start(device).predict
    if target:
        sheet.save(link_batch, target)
        print_note(f"Wrote {target}.")
    else:
        with open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as out:
            sheet.write(link_batch, out)
    if sheet.decisions:
        print_note(_describe_decisions(sheet.decisions))
    elif sheet.tied:
        print_note(f"In {sheet.tied:,} of the rows, several concepts tie. --decide marks those.")


def _describe_decisions(decisions: Counter[str]) -> str:
    accepted, review, none = (decisions[name] for name in ("accept", "review", "none"))
    return f"Accepted: {accepted:,}. To review: {review:,}. Without a likely concept: {none:,}."


def _dictionaries(
    paths: Words, format: str | None, settings: Words, called: str = "dictionary"
) -> tuple[list[dict[str, Any]], list["Location"]]:
    """Returns each dictionary's keys, and the files of all. Errors name the option `called`."""
    from keblm_ray.config.settings import override
    from keblm_ray.sources.dictionaries import name_source

    if (format or settings) and not paths:
        raise InputError("--format and --set describe a --dictionary, and none is given.")
    shared = {"format": format.lower()} if format else {}
    keys = [override({"path": path} | shared, settings or ()) for path in paths or ()]
    try:
        files = [file for source in map(name_source, keys) for file in chain(*source.inputs())]
    except InputError as error:
        raise InputError(re.sub("^dictionary", called, str(error))) from None
    return keys, [file.location for file in files]


def _input_file(path: str) -> "InputFile":
    from keblm_ray.sources.reading.files import one_file

    return one_file(location(path))


def _output_file(out: str, *read: "Location") -> "Location":
    target = location(out)
    if any(map(target.is_same_file, read)):
        raise InputError("--out: it is a file that is read. Choose another.")
    if target.exists() and not target.is_file():
        raise InputError(f"--out: {target} is not a file.")
    return target


def _checked_accept_at(accept_at: float | None) -> float:
    if accept_at is not None and not 0.5 <= accept_at < 1:
        raise InputError("--accept-at: it should be a share from 0.5 to below 1, such as 0.95.")
    return accept_at or ACCEPT_AT


def _require_one_input(file: str | None, corpus: str | None, out: str | None) -> None:
    if bool(file) == bool(corpus):
        raise InputError("Give FILE, or else --corpus with --out.")
    if corpus and not out:
        raise InputError("--corpus needs --out, the folder for its answers.")


def _refuse_without_corpus(**options: object) -> None:
    for name, value in options.items():
        if value:
            raise InputError(f"--{name.replace('_', '-')} goes with --corpus.")
