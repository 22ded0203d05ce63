"""Defines the commands that use a model: to embed, predict, link, map, explain and export."""

import json
import re
import sys
from collections import Counter
from dataclasses import asdict, replace
from itertools import chain
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from keblm_ray.cli.output import logging_to, print_candidates, print_explanation, print_note
from keblm_ray.cli.parameters import Words, argument, location, option
from keblm_ray.cluster.startup import keep_arrow_from_pandas
from keblm_ray.errors import InputError
from keblm_ray.linking.candidate import ACCEPT_AT, MAX_TOP

if TYPE_CHECKING:
    from keblm_ray.inference.batch_inference import Annotate, InferenceJob, LinkMentions, Predictor
    from keblm_ray.inference.texts import TextReader
    from keblm_ray.sources.reading.files import InputFile
    from keblm_ray.store import Location
    from keblm_ray.store.outputs import EditableOutput

ModelName = Annotated[str, argument("M", "A run, a model folder, or a Hugging Face encoder.")]
Pooling = Annotated[
    Literal["first", "mean"] | None,
    typer.Option(help="A text's vector: its first token's, or the mean. By default M's own."),
]
Device = Annotated[
    str | None, option("D", "Such as cpu, cuda:1 or mps. By default any NVIDIA GPU.")
]
Precision = Annotated[
    Literal["fp32", "bf16", "fp16", "int8", "auto"],
    typer.Option(
        help="int8 is fastest on a CPU, and half precision on a GPU, where auto picks one."
    ),
]
CorpusPath = Annotated[
    str | None, option("PATH", "A folder or glob of text, tables or PubMed, answered on Ray.")
]
TextPath = Annotated[
    str | None, argument("[FILE]", "A text on each line, a table, or a folder or glob of notes.")
]
Document = Annotated[
    Literal["line", "file"] | None,
    typer.Option(help="What one plain text is. By default a folder's file, or a file's line."),
]
TextColumn = Annotated[str | None, option("NAME", "A table's column of texts. By default text.")]
CorpusOut = Annotated[str | None, option("DIR", "With --corpus, the folder for its Parquet files.")]
IdColumn = Annotated[
    str | None, option("NAME", "A table's column of ids. By default id, doc_id or note_id.")
]
Dictionary = Annotated[
    Words, option("PATH", "Any source with names. Several merge. By default, the one that M kept.")
]
Format = Annotated[str | None, option("F", "The dictionary's, if its name does not tell.")]
Keys = Annotated[Words, option("KEY=VALUE", "A key of that format. May be repeated.", "--set")]
AcceptAt = Annotated[
    float | None, option("P", f"The precision wanted of what is accepted. By default {ACCEPT_AT}.")
]
Force = Annotated[
    bool, typer.Option("--force", help="Replace --out even if it is not as keblm last wrote it.")
]
_SPAN_SUFFIXES = (".html", ".csv", ".tsv", ".xlsx", ".jsonl")
_MARKED_IN_JSON = 'They have "truncated": true.'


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
    force: Force = False,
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
        keep_arrow_from_pandas()
    if not (corpus or csv or mentions) and sys.stdin.isatty():
        print_note("Type a mention on each line, and end with Ctrl-D.")
    wanted = _checked_accept_at(accept_at) if decide or accept_at is not None else None
    keys, _ = _dictionaries(dictionary, format, settings)

    from keblm_ray.inference.batch_inference import LinkMentions
    from keblm_ray.store.outputs import EditableOutput, protect_standard_output

    top = top or (1 if csv else 5)
    job = LinkMentions(model, precision, top, pooling, wanted, dictionaries=keys or None)
    if corpus and out:
        _run_job(job, _reader(job, column, id_column, None), None, corpus, out, device)
    elif csv and column:
        file = _input_file(csv)
        read = [file.location, *job.originals()]
        target = EditableOutput(_output_file(out, *read), force) if out else None
        if not target:
            protect_standard_output(read)
        _link_column(job, file, column, sheet, target, device)
    else:
        protect_standard_output(job.originals())
        _link_lines(job.start(device), mentions)


@logging_to()
def annotate(
    model: ModelName,
    file: TextPath = None,
    dictionary: Dictionary = None,
    format: Format = None,
    settings: Keys = None,
    tagger: Annotated[
        str | None,
        option("T", "The model that finds the spans. By default M, or names are matched."),
    ] = None,
    nested: Annotated[
        bool, typer.Option("--nested", help="Also find mentions within mentions.")
    ] = False,
    out: Annotated[
        str | None,
        option("FILE", "A .html, .csv, .tsv, .xlsx or .jsonl file. With --corpus, a folder."),
    ] = None,
    with_text: Annotated[
        bool, typer.Option("--with-text", help="Keep all the text, so that --out is a task file.")
    ] = False,
    force: Force = False,
    corpus: CorpusPath = None,
    column: TextColumn = None,
    id_column: IdColumn = None,
    document: Document = None,
    accept_at: AcceptAt = None,
    device: Device = None,
    precision: Precision = "fp32",
) -> None:
    """Find the mentions of a dictionary's concepts in documents. By default, print JSON Lines."""
    _require_one_input(file, corpus, out)
    suffix = PurePath(out or "").suffix.lower()
    if file and out and suffix not in _SPAN_SUFFIXES:
        raise InputError("--out: its name should end in .html, .csv, .tsv, .xlsx or .jsonl.")
    if corpus and suffix in _SPAN_SUFFIXES:
        raise InputError(f"--out: with --corpus it is a folder. For {suffix}, leave out --corpus.")
    wanted = _checked_accept_at(accept_at)
    if not corpus:
        keep_arrow_from_pandas()
    keys, _ = _dictionaries(dictionary, format, settings)

    from keblm_ray.inference.batch_inference import Annotate

    job = Annotate(
        model, precision, wanted, nested, with_text, tagger=tagger, dictionaries=keys or None
    )
    reader = _reader(job, column, id_column, document)
    if file and out:
        _annotate_to_file(job, reader, location(file), out, force, device)
    else:
        _run_job(job, reader, file, corpus, out, device)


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
    force: Force = False,
    device: Device = None,
) -> None:
    """Map each term of one vocabulary to a concept of another, and write SSSOM."""
    from keblm_ray.inference.mapping import map_vocabulary
    from keblm_ray.inference.model import load
    from keblm_ray.store.outputs import EditableOutput

    wanted = _checked_accept_at(accept_at)
    keys, read = _dictionaries(dictionary, format, settings)
    [source_keys], source_files = _dictionaries([source], None, source_settings, "SOURCE")
    target = _output_file(out, *read, *source_files)
    if not target.name.lower().endswith(".tsv"):
        raise InputError("--out: its name should end in .sssom.tsv.")
    output = EditableOutput(target, force)
    decisions = map_vocabulary(load(model, device=device), source_keys, keys, wanted, output)
    print_note(f"Wrote {target}. {_describe_decisions(decisions)}")


@logging_to()
def embed(
    model: ModelName,
    out: Annotated[str, option("VECTORS", "A .npy or .parquet file. With --corpus, a folder.")],
    file: TextPath = None,
    corpus: CorpusPath = None,
    column: TextColumn = None,
    id_column: IdColumn = None,
    document: Document = None,
    pooling: Pooling = None,
    device: Device = None,
    precision: Precision = "fp32",
) -> None:
    """Write a vector for each text of a file, a folder or a corpus."""
    _require_one_input(file, corpus, out)

    from keblm_ray.inference.batch_inference import Embed

    job = Embed(model, precision, pooling)
    reader = _reader(job, column, id_column, document)
    if file:
        _embed_here(job, reader, location(file), out, device)
    else:
        _run_job(job, reader, None, corpus, out, device)


@logging_to()
def predict(
    model: Annotated[str, argument("M", "The --out of a finetune.")],
    file: Annotated[
        str | None, argument("[FILE]", "As for annotate. A pair is two texts with a tab, or a row.")
    ] = None,
    corpus: CorpusPath = None,
    out: CorpusOut = None,
    column: Annotated[Words, option("NAME", "A table's column of texts. Twice for a pair.")] = None,
    id_column: IdColumn = None,
    document: Document = None,
    device: Device = None,
    precision: Precision = "fp32",
) -> None:
    """Print a fine-tuned model's labels or spans, as JSON Lines."""
    _require_one_input(file, corpus, out)

    from keblm_ray.inference.batch_inference import Predict

    job = Predict(model, precision)
    _run_job(job, _reader(job, column, id_column, document), file, corpus, out, device)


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
    from keblm_ray.inference.model import load
    from keblm_ray.store.outputs import empty_folder

    folder = empty_folder(out)
    load(model, device="cpu").export(folder.uri, int8=int8)
    print_note(f"Wrote {folder}. Its README.md has the lines that load it.")


def _reader(
    job: "InferenceJob", column: str | Words, id_column: str | None, document: Document
) -> "TextReader":
    from keblm_ray.inference.texts import Columns

    columns = Columns([column] if isinstance(column, str) else column or [], id_column)
    return job.reader(columns, document)


def _run_job(
    job: "InferenceJob",
    reader: "TextReader",
    path: str | None,
    corpus: str | None,
    out: str | None,
    device: str | None,
) -> None:
    """Predicts a corpus on Ray into `out`, or else prints the predictions for `path`."""
    if corpus and out:
        from keblm_ray.cli.progress import quiet_console
        from keblm_ray.inference.ray_inference import predict_corpus

        folder = location(out)
        rows, cut = predict_corpus(job, location(corpus), reader, folder, device, quiet_console)
        print_note(f"{folder} has the answers for {rows:,} rows.")
        _note_truncated(cut, "The column truncated marks them.")
    elif path:
        from keblm_ray.inference.text_files import TextFiles
        from keblm_ray.store.outputs import protect_standard_output

        _refuse_without_corpus(out=out)
        found = TextFiles.find(location(path))
        protect_standard_output([*found.locations, *job.originals()])
        checked, predictor = found.checked_rows(reader), job.start(device)
        for record in predictor.records(checked):
            print(json.dumps(record))
        _note_truncated(predictor.truncated, _MARKED_IN_JSON)


def _annotate_to_file(
    job: "Annotate",
    reader: "TextReader",
    path: "Location",
    out: str,
    force: bool,
    device: str | None,
) -> None:
    from keblm_ray.inference.span_files import SpanCounts, write_json_lines, write_sheet
    from keblm_ray.inference.text_files import TextFiles
    from keblm_ray.store.outputs import EditableOutput

    found, suffix = TextFiles.find(path, location(out)), PurePath(out).suffix.lower()
    target = EditableOutput(_output_file(out, *found.locations, *job.originals()), force)
    rows, counts = found.checked_rows(reader), SpanCounts()
    predictor = replace(job, with_text=job.with_text or suffix != ".jsonl").start(device)
    records = map(counts.add, predictor.records(rows))
    with target.writing() as stream:
        if suffix == ".html":
            from keblm_ray.report.documents import write_documents

            write_documents(records, stream, path.name)
        elif suffix == ".jsonl":
            write_json_lines(records, stream)
        else:
            write_sheet(records, stream, suffix, whole=job.with_text)
    print_note(
        f"Wrote {target.location}. Documents: {rows.count:,}. Spans: {counts.decisions.total():,}, "
        f"of which negated: {counts.negated:,}.",
        _describe_decisions(counts.decisions),
    )


def _embed_here(
    job: "InferenceJob", reader: "TextReader", path: "Location", out: str, device: str | None
) -> None:
    from keblm_ray.inference.text_files import TextFiles
    from keblm_ray.inference.vector_files import write_npy, write_parquet

    if not out.lower().endswith((".npy", ".parquet")):
        raise InputError("--out: its name should end in .npy or .parquet.")
    found = TextFiles.find(path)
    target = _output_file(out, *found.locations, *job.originals())
    rows = found.checked_rows(reader)
    predictor = job.start(device)
    width, described = predictor.predict([]).shape[1], None
    if out.lower().endswith(".npy"):
        described = write_npy(predictor, rows, width, target)
    else:
        write_parquet(predictor, rows, width, target)
    print_note(f"Wrote {rows.count:,} × {width} values to {target}.")
    if described:
        print_note(f"{described} says which text each row is.")
    _note_truncated(predictor.truncated, f"{described or target} marks them as truncated.")


def _note_truncated(count: int, where: str) -> None:
    if count:
        print_note(f"Cut {count:,} of the rows, which are longer than the model reads. {where}")


def _link_lines(predictor: "Predictor", mentions: list[str] | None) -> None:
    from keblm_ray.inference.texts import in_batches, read_standard_input

    lines = mentions or read_standard_input()
    is_typed = not mentions and sys.stdin.isatty()
    for batch in ([line] for line in lines) if is_typed else in_batches(lines):
        if not mentions and any(re.match(r'\{"\w+": ', line) for line in batch):
            raise InputError("Standard input is JSON. To link a tagger's spans, use `annotate`.")
        if sys.stdout.isatty():
            found, is_cut = predictor.run(batch)
            shown = ("(cut) " * cut + text for text, cut in zip(batch, is_cut, strict=True))
            print_candidates(list(zip(shown, found, strict=True)))
        else:
            for fields in predictor.fields(batch):
                print(json.dumps(fields))
            sys.stdout.flush()
    marks = "They start with (cut)." if sys.stdout.isatty() else _MARKED_IN_JSON
    _note_truncated(predictor.truncated, marks)


def _link_column(
    job: "LinkMentions",
    file: "InputFile",
    column: str,
    sheet_name: str | None,
    target: "EditableOutput | None",
    device: str | None,
) -> None:
    from keblm_ray.inference.spreadsheet import Spreadsheet

    if target and not target.location.name.lower().endswith((".csv", ".tsv", ".txt", ".xlsx")):
        raise InputError("--out: its name should end in .csv, .tsv, .txt or .xlsx.")
    sheet = Spreadsheet(file, column, job.top, job.accept_at is not None, sheet_name)
    predictor = job.start(device)
    if job.cuts_any(predictor.model, sheet.mentions()):
        sheet.add_cut_column()
    if target:
        sheet.save(predictor.run, target)
        print_note(f"Wrote {target.location}.")
    else:
        with open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as out:
            sheet.write(predictor.run, out)
    _note_truncated(predictor.truncated, "The last column marks them.")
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
    return target.as_private_as(read)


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
