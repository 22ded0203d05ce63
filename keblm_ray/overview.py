"""`overview.json`: what a run is made of, for a reader who has neither its sources nor Ray."""

from pydantic import BaseModel, Field

from keblm_ray.data.examples import ExampleStore
from keblm_ray.data.tables import SourceTables
from keblm_ray.plan import Plan
from keblm_ray.record import Record
from keblm_ray.stage import Stage


class SourceOverview(BaseModel):
    format: str
    file: str
    """The last part of its path."""
    files: int
    records: int
    rows: dict[str, int]
    """By table."""
    dropped: dict[str, int]
    """By reason."""
    skipped_files: int


class ExamplesOverview(BaseModel):
    sources: list[str]
    train: int
    held_out: int
    dropped: dict[str, int]


class Overview(Record):
    backbone: str
    stages: dict[str, str]
    """Each one's fingerprint, in order. The last makes the model."""
    sources: dict[str, SourceOverview] = Field({})
    """Those that are prepared."""
    examples: dict[str, ExamplesOverview] = Field({})


def overview_of(plan: Plan) -> Overview:
    built = (stage for stage in plan.feeds if ExampleStore(stage.examples).is_done)
    return Overview(
        backbone=plan.final.backbone.public_name,
        stages={stage.name: stage.fingerprint for stage in plan.stages},
        sources={name: _of_source(each) for name, each in plan.tables.items() if each.is_done},
        examples={stage.name: _of_examples(plan, stage) for stage in built},
    )


def _of_source(tables: SourceTables) -> SourceOverview:
    counts, source = tables.counts(), tables.source
    return SourceOverview(
        format=source.format,
        file=source.public_path,
        files=len(tables.files),
        records=counts.tally.records,
        rows={name: counts.rows[name] for name in source.provides},
        dropped=dict(counts.tally.dropped.most_common()),
        skipped_files=len(counts.tally.skipped),
    )


def _of_examples(plan: Plan, stage: Stage) -> ExamplesOverview:
    counts = ExampleStore(stage.examples).counts()
    return ExamplesOverview(
        sources=plan.recipe.sources_of(stage.name),
        train=counts.train,
        held_out=counts.held_out,
        dropped=counts.dropped,
    )
