"""The page of a fine-tuning, or of an ablation."""

import json
from collections.abc import Iterator
from contextlib import suppress

from keblm_ray.errors import InputError
from keblm_ray.report import result_tables
from keblm_ray.report.page import fill
from keblm_ray.report.result_tables import ResultTable
from keblm_ray.runs.results import Ablation, Results
from keblm_ray.store import Location


def write_finetuning_report(folder: Location, file: Location, errors: int) -> None:
    """With up to `errors` mentions that the linker got wrong. Only those are text from the data."""
    results, ablation = (
        Results.find(folder / "results.json"),
        Ablation.find(folder / "ablation.json"),
    )
    if not (results or ablation):
        raise InputError(f"{folder} has no results: its command has not finished.")
    if errors and not (results and results.linking):
        raise InputError("--errors: it needs the results of a finetune for linking.")
    page = fill(
        "finetuning.html",
        name=folder.name,
        scores=result_tables.of_scores(results) if results else None,
        coverage=result_tables.of_coverage(results.linking)
        if results and results.linking
        else None,
        grid=result_tables.of_grid(results) if results and len(results.grid) > 1 else None,
        ablation=result_tables.of_ablation(ablation.rows) if ablation else None,
        errors=_errors(folder, results, errors) if results and errors else None,
    )
    file.write_bytes(page.encode())


def discard_report(folder: Location) -> None:
    """It would show earlier results. A page that is not ours stays."""
    page = folder / "report.html"
    if page.is_file() and b"A keblm-ray fine-tuning" in page.read_bytes():
        page.delete()


def _errors(folder: Location, results: Results, most: int) -> ResultTable:
    """From dev, so that what a reader learns from them does not flatter the score on test."""
    file = folder / f"predictions/seed-{results.seeds[results.best_seed]}/dev.jsonl"
    with suppress(OSError, ValueError, KeyError, TypeError, IndexError):
        wrong = dict(_wrong_answers(file))
        rows = sorted(wrong, key=wrong.__getitem__, reverse=True)[:most]
        note = f"{len(rows):,} of the {len(wrong):,} distinct errors, the most confident first."
        words = ["mention", "its label", "the answer", "by the name", "decision"]
        return ResultTable(words, ["confidence"], list(map(list, rows)), [note])
    raise InputError(f"{file} is missing or damaged.")


def _wrong_answers(file: Location) -> Iterator[tuple[tuple[str, ...], float]]:
    for row in map(json.loads, file.read_bytes().splitlines()):
        for part in (part for part in row["predicted"] if not part["is_right"]):
            answer = name = ""
            if part["candidates"]:
                first = part["candidates"][0]
                answer, name = f"{first['label']} ({first['concept_id']})", first["name"]
            cells = part["text"], part["gold"], answer, name, part["decision"]
            yield (*cells, f"{part['confidence']:.0%}"), part["confidence"]
