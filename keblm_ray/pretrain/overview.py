"""Counting what a run is made of."""

from keblm_ray.data.prepared_source import PreparedSource
from keblm_ray.pretrain.plan import Plan
from keblm_ray.runs.overview import ExamplesOverview, Overview, SourceOverview
from keblm_ray.runs.stage import Feed


def overview_of(plan: Plan) -> Overview:
    built = (feed for feed in plan.feeds if feed.store.is_done)
    return Overview(
        backbone=plan.final.backbone.public_name,
        stages={stage.name: stage.fingerprint for stage in plan.stages},
        sources={name: _of_source(each) for name, each in plan.tables.items() if each.is_done},
        examples={feed.name: _of_examples(plan, feed) for feed in built},
        tasks=[task.name for task in plan.tasks],
    )


def _of_source(tables: PreparedSource) -> SourceOverview:
    counts, source = tables.counts(), tables.source
    return SourceOverview(
        format=source.format,
        file=source.public_path,
        files=len(tables.files),
        records=counts.tally.records,
        rows={name: counts.rows[name] for name in source.provides if name in counts.rows},
        dropped=dict(counts.tally.dropped.most_common()),
        suspicious=list(counts.tally.suspicious),
        doubts=dict(counts.tally.doubts),
        skipped_files=len(counts.tally.skipped),
    )


def _of_examples(plan: Plan, feed: Feed) -> ExamplesOverview:
    counts = feed.store.counts()
    sources = plan.recipe.sources_of(feed.name)
    return ExamplesOverview(
        sources=sources,
        train=counts.train,
        held_out=counts.held_out,
        dropped=counts.dropped,
        suspicious=counts.suspicious,
    )
