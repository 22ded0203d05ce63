"""Writes the HTML pages of a run and of a fine-tuning."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle

from keblm_ray.errors import InputError
from keblm_ray.report import charts, tables
from keblm_ray.report.charts import Chart, StageView
from keblm_ray.report.tables import ResultTable
from keblm_ray.report.templates import render
from keblm_ray.runs.curves import read_curves
from keblm_ray.runs.folder import Marked, Overview, RunFolder
from keblm_ray.runs.results import Ablation, Comparison, Downstream, Results, predictions_file
from keblm_ray.runs.stage import (
    MIXTURE,
    RESULT,
    Mixture,
    ScoreChange,
    StageResult,
    meaning,
    score_changes,
)
from keblm_ray.runs.status import DONE, Status, describe_driver, read_status
from keblm_ray.store import Location


@dataclass(frozen=True)
class RunView:
    name: str
    status: Status
    overview: Overview
    stages: list[StageView]
    mixture: Mixture | None
    downstream: list[Downstream]
    comparison: Comparison | None
    marked: Marked | None


def read_run(folder: RunFolder) -> RunView:
    """Reads a run's folder, leaving out scores that belong to an earlier model of it."""
    status = read_status(folder.root)
    if not (overview := Overview.find(folder.overview)):
        raise InputError(f"{folder.root} has only just started. Try again in a moment.")
    stages = list(_read_stages(folder, status, overview))
    *_, (final, model) = overview.stages.items()
    stored = [Downstream.read(folder.downstream / name) for name in folder.downstream.files()]
    downstream = sorted((d for d in stored if d.model == model), key=lambda d: (d.task, d.out))
    mixture = Mixture.find(folder.stage(final, model) / MIXTURE)
    comparison = Comparison.find(folder.task_scores)
    comparison = comparison if comparison and comparison.models == [model] else None
    marked = Marked.find_whole(folder.marked)
    marked = marked if marked and marked.model == model else None
    name = folder.root.name
    return RunView(name, status, overview, stages, mixture, downstream, comparison, marked)


def write_report(folder: RunFolder, file: Location | None = None) -> None:
    """Writes a run's page, by default into its folder."""
    run = read_run(folder)
    *adapters, final = stages = run.stages
    has_begun, comparison = any(stage.curves.attempts for stage in stages), run.comparison
    colours = {stage.name: stage.colour for stage in stages}
    _render(
        "run.html",
        file or folder.report,
        run=run,
        standing="" if run.status.outcome == "finished" else describe_driver(run.status),
        is_in_run=file is None or file.parent == folder.root,
        is_whole=final.result is not None,
        findings=tables.findings(comparison) if comparison else [],
        task_table=tables.comparison_table(comparison) if comparison else None,
        terms=tables.glossary(comparison) if comparison else {},
        no_tasks=tables.NO_TASKS,
        task_curves=list(_score_charts(stages, "tasks/")),
        gains=list(_gains([final] if final.result else adapters)),
        colours=colours,
        timelines=[charts.timeline(stages, inches) for inches in (10.4, 3.4) if has_begun],
        losses=_curve_charts(stages, "train/loss"),
        held_out=list(_score_charts(stages, "held_out/")),
        rates=_curve_charts(stages, "train/tokens_per_second", "count"),
        waits=_curve_charts(stages, "train/data_wait", "%"),
        mixtures=list(charts.mixtures(run.mixture, colours)) if run.mixture else [],
        downstream=list(map(_downstream_table, run.downstream)),
    )


def write_finetuning_report(folder: Location, file: Location, errors: int) -> None:
    """Writes a fine-tuning's page. Its only text from the data is up to `errors` wrong links."""
    results = Results.find(folder / "results.json")
    ablation = Ablation.find(folder / "ablation.json")
    if not (results or ablation):
        raise InputError(f"{folder} has no results: its command has not finished.")
    if errors and not (results and results.linking):
        raise InputError("--errors: it needs the results of a finetune for linking.")
    _render(
        "finetuning.html",
        file,
        name=folder.name,
        scores=tables.scores_table(results) if results else None,
        coverage=tables.coverage_table(results) if results else None,
        grid=tables.grid_table(results) if results else None,
        ablation=tables.ablation_table(ablation.rows) if ablation else None,
        errors=_errors_table(folder, results, errors) if results and errors else None,
    )


def discard_report(folder: Location) -> None:
    """Deletes a fine-tuning's page, which would show earlier results. Any other page stays."""
    page = folder / "report.html"
    if page.is_file() and b"A keblm-ray fine-tuning" in page.read_bytes():
        page.delete()


def _render(template: str, file: Location, **values: object) -> None:
    file.write_bytes("".join(render(template, **values)).encode())


def _read_stages(run: RunFolder, status: Status, overview: Overview) -> Iterator[StageView]:
    for (name, fingerprint), colour in zip(overview.stages.items(), cycle(charts.COLOURS)):
        folder, latest = run.stage(name, fingerprint), status.stages.get(name)
        latest = latest if latest and latest.fingerprint == fingerprint else None
        result = StageResult.find(folder / RESULT)
        state: str = latest.state if latest else "waiting"
        if result and state not in DONE:
            state = "done"
        elif not status.is_alive and state not in (*DONE, "failed"):
            state = "unfinished"
        yield StageView(name, colour, state, latest, result, read_curves(folder))


def _gains(stages: list[StageView]) -> Iterator[tuple[str, ScoreChange, str]]:
    for stage in stages:
        for gain in score_changes(stage.result) if stage.result else ():
            yield stage.name, gain, meaning(gain.metric)


def _curve_charts(stages: list[StageView], tag: str, unit: str = "") -> list[Chart]:
    curves = ((stage, stage.curves.by_tag.get(tag)) for stage in stages)
    return [charts.curve(stage, points, unit) for stage, points in curves if points]


def _score_charts(stages: list[StageView], section: str) -> Iterator[Chart]:
    for stage in stages:
        for tag, points in stage.curves.by_tag.items():
            if tag.startswith(section) and any(points):
                yield charts.held_out(stage, tag.removeprefix(section), points)


def _downstream_table(downstream: Downstream) -> tuple[str, ResultTable]:
    first, *others = downstream.rows.values()
    table = tables.ablation_table(downstream.rows) if others else tables.scores_table(first)
    return f"{downstream.task}, {'ablated' if others else 'fine-tuned'} in {downstream.out}", table


def _errors_table(folder: Location, results: Results, most: int) -> ResultTable:
    """Lists errors on dev, so that what a reader learns from them does not flatter test."""
    file = folder / predictions_file(results.seeds[results.best_seed], "dev")
    with suppress(OSError, ValueError, KeyError, TypeError, IndexError):
        wrong = dict(_wrong_links(file))
        rows = sorted(wrong, key=wrong.__getitem__, reverse=True)[:most]
        note = f"{len(rows):,} of the {len(wrong):,} distinct errors, the most confident first."
        titles = ["mention", "its label", "the answer", "by the name", "decision"]
        return ResultTable(titles, ["confidence"], list(map(list, rows)), [note])
    raise InputError(f"{file} is missing or damaged.")


def _wrong_links(file: Location) -> Iterator[tuple[tuple[str, ...], float]]:
    """Yields the cells of each error, with its confidence."""
    for row in map(json.loads, file.read_bytes().splitlines()):
        for part in (part for part in row["predicted"] if not part["is_right"]):
            concept = name = ""
            if part["candidates"]:
                first = part["candidates"][0]
                concept, name = f"{first['label']} ({first['concept_id']})", first["name"]
            cells = part["text"], part["gold"], concept, name, part["decision"]
            yield (*cells, f"{part['confidence']:.0%}"), part["confidence"]
