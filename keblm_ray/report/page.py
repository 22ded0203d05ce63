"""From a run's facts to its page."""

import time
from collections.abc import Iterator

import jinja2

from keblm_ray.report import charts, result_tables
from keblm_ray.report.charts import Chart
from keblm_ray.report.comparison import NO_TASKS, findings, of_comparison, terms_of
from keblm_ray.report.facts import Facts, StageFacts, read_facts
from keblm_ray.report.result_tables import ResultTable
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.metrics import ScoreChange, meaning, score_changes
from keblm_ray.runs.results import Downstream
from keblm_ray.runs.status import describe_driver, duration
from keblm_ray.store import Location


def write_report(run: RunFolder, file: Location | None = None) -> None:
    (file or run.report).write_bytes(render(read_facts(run)).encode())


def fill(template: str, **values: object) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(count="{:,.0f}".format, share="{:.1%}".format, duration=duration)
    written = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
    return pages.get_template(template).render(written=written, **values)


def render(facts: Facts) -> str:
    *adapters, final = stages = facts.stages
    colours, has_begun = charts.colours_of(stages), any(s.curves.attempts for s in stages)
    scores = facts.comparison
    return fill(
        "page.html",
        facts=facts,
        standing="" if facts.status.outcome == "finished" else describe_driver(facts.status),
        is_whole=final.result is not None,
        findings=findings(scores) if scores else [],
        task_table=of_comparison(scores) if scores else None,
        terms=terms_of(scores) if scores else {},
        no_tasks=NO_TASKS,
        task_curves=list(_scores_by_step(stages, "tasks/")),
        gains=list(_gains([final] if final.result else adapters)),
        colours=colours,
        timelines=[charts.timeline(stages, inches) for inches in (10.4, 3.4) if has_begun],
        losses=_curves(stages, "train/loss"),
        held_out=list(_scores_by_step(stages, "held_out/")),
        rates=_curves(stages, "train/tokens_per_second", "count"),
        waits=_curves(stages, "train/data_wait", "%"),
        mixtures=list(_mixtures(facts)),
        downstream=[_scores(each) for each in facts.downstream],
    )


def _gains(stages: list[StageFacts]) -> Iterator[tuple[str, ScoreChange, str]]:
    for stage in stages:
        for gain in score_changes(stage.result) if stage.result else ():
            yield stage.name, gain, meaning(gain.metric)


def _curves(stages: list[StageFacts], tag: str, unit: str = "") -> list[Chart]:
    colours = charts.colours_of(stages)
    return [
        charts.curve(stage.name, points, colours[stage.name], unit)
        for stage in stages
        if (points := stage.curves.by_tag.get(tag))
    ]


def _scores_by_step(stages: list[StageFacts], section: str) -> Iterator[Chart]:
    for stage, colour in zip(stages, charts.colours_of(stages).values(), strict=True):
        for tag, points in stage.curves.by_tag.items():
            if tag.startswith(section) and any(points):
                yield charts.held_out(stage.name, tag.removeprefix(section), points, colour)


def _mixtures(facts: Facts) -> Iterator[Chart]:
    if fusion := facts.mixture:
        for kind in fusion.weights:
            title = f"texts of {kind}" if kind in fusion.adapters else "documents"
            yield charts.mixture(fusion, kind, title, charts.colours_of(facts.stages))


def _scores(left: Downstream) -> tuple[str, ResultTable]:
    """With its title."""
    first, *others = left.rows.values()
    table = result_tables.of_ablation(left.rows) if others else result_tables.of_scores(first)
    return f"{left.task}, {'ablated' if others else 'fine-tuned'} in {left.out}", table
