"""From a recipe to its stages, and the tables and examples that they need. No Ray is started."""

from dataclasses import dataclass, replace
from pathlib import Path

from keblm_ray.data.building import build_examples
from keblm_ray.data.phases import Build
from keblm_ray.data.prepared_source import PreparedSource
from keblm_ray.errors import InputError
from keblm_ray.model.backbone import Backbone, Pooling
from keblm_ray.pretrain.fingerprints import Fingerprints, name_tables
from keblm_ray.pretrain.new_files import (
    checkpoint_left_behind,
    note_on_new_files,
    tables_before_new_files,
)
from keblm_ray.runs.examples import ExampleStore
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.origin import Origin
from keblm_ray.runs.recipe import CONSOLIDATE, JOINT, Recipe, key_of
from keblm_ray.runs.stage import Feed, Stage
from keblm_ray.tasks.untuned import UntunedTask, held_out_names, read_untuned


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    """With every default filled in that does not depend on the cluster."""
    run: RunFolder
    origin: Origin
    tables: dict[str, PreparedSource]
    final: Stage
    """Consolidation, or joint pretraining."""
    tasks: list[UntunedTask]
    excluded: frozenset[str]
    """The names that no stage may read."""
    notes: list[str]
    """On the sources' new files that it leaves out."""

    @property
    def adapters(self) -> tuple[Stage, ...]:
        return self.final.adapters

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (*self.adapters, self.final)

    @property
    def feeds(self) -> list[Feed]:
        return [feed for stage in self.stages for feed in stage.feeds]

    def example_builds(self) -> dict[str, Build]:
        """For the feeds that lack their examples, once the tables are there."""
        missing = {feed.store.folder.name: feed for feed in self.feeds if not feed.store.is_done}
        builds = {}
        for feed in missing.values():
            sources = [self.tables[name] for name in self.recipe.sources_of(feed.name)]
            naming = [self.tables[name] for name in self.recipe.name_sources_of(feed.name)]
            builds[feed.name] = build_examples(feed, sources, naming, self.excluded)
        return builds

    def steps(self, stage: Stage) -> int:
        """Known once the stage's examples are prepared. Refuses a stage that has too few."""
        for feed in stage.feeds:
            self._check_examples(feed, stage)
        adapters = [self.steps(adapter) for adapter in stage.adapters]
        return stage.objective.total_steps(stage.store.counts().train, adapters)

    def _check_examples(self, feed: Feed, stage: Stage) -> None:
        objective, counts = feed.objective, feed.store.counts()
        key, sources = key_of(feed.name), ", ".join(self.recipe.sources_of(feed.name))
        if not counts.train or not counts.held_out:
            dropped = "".join(f" Dropped: {n:,} ({why})." for why, n in counts.dropped.items())
            raise InputError(
                f"{key}: the {objective.table} of {sources} give {counts.train:,} examples to "
                f"train on and {counts.held_out:,} to hold out, and it needs both.{dropped}"
            )
        if counts.train < objective.fewest_examples:
            raise InputError(
                f"{key_of(stage.name)}.batch_size: {stage.objective.batch_size:,} takes more than "
                f"the {counts.train:,} training examples that {sources} can give. Lower it."
            )


def plan_tables(recipe: Recipe, run: RunFolder, origin: Origin) -> dict[str, PreparedSource]:
    origin.keep_versions(recipe.sources.values(), recipe.take_corrections)
    tables = {}
    for name, source in recipe.sources.items():
        try:
            inputs = source.inputs_of_version(origin.versions[type(source).__name__])
            if any(run.holds(file.location) for input in inputs for file in input):
                raise InputError(f"it takes in files that the run stores in {run.root}. Narrow it.")
            tables[name] = name_tables(source, inputs, run, origin)
        except (InputError, OSError) as error:
            raise InputError(f"sources.{name}.path: {error}") from None
    return tables


def table_builds(tables: dict[str, PreparedSource]) -> dict[str, Build]:
    """For the sources that are new or changed."""
    missing = {each.folder.name: name for name, each in tables.items() if not each.is_done}
    return {name: tables[name].build() for name in missing.values()}


def make_plan(recipe: Recipe, run: RunFolder, origin: Origin | None = None) -> Plan:
    """By default with the run's own origin. It adds to that what the run has not used before."""
    origin = origin or run.origin()
    tables = plan_tables(recipe, run, origin)
    try:
        tasks = read_untuned(recipe.evaluate, "dev")
    except InputError as error:
        raise InputError(f"evaluate: {error}") from None
    excluded = frozenset(held_out_names(tasks) if recipe.exclude_task_names else ())
    backbone = _find_backbone(recipe, run, origin)
    _check_backbone(recipe, backbone)
    recipe = _resolve(recipe, backbone, origin)
    origin.keep_versions(recipe.feeds.values(), recipe.take_corrections)
    final = _final_stage(recipe, run, origin, tables, backbone, excluded)
    notes: list[str] = []
    if not recipe.take_new_files and (begun := tables_before_new_files(tables, origin, run)):
        earlier = _final_stage(recipe, run, origin, tables | begun, backbone, excluded)
        if stage := checkpoint_left_behind(earlier, final):
            notes = [note_on_new_files(x, tables[x], begun[x], stage) for x in begun]
            tables, final = tables | begun, earlier
    _check_fused_adapters_remain(final)
    return Plan(recipe, run, origin, tables, final, tasks, excluded, notes)


def _final_stage(
    recipe: Recipe,
    run: RunFolder,
    origin: Origin,
    tables: dict[str, PreparedSource],
    backbone: Backbone,
    excluded: frozenset[str],
) -> Stage:
    """It holds the adapters' stages."""
    objectives = {name: origin.with_defaults(each) for name, each in recipe.feeds.items()}
    fingerprints = Fingerprints(recipe, objectives, origin, tables, backbone, excluded)

    def feed(name: str) -> Feed:
        store = ExampleStore(run.examples / fingerprints.examples(name))
        return Feed(name, objectives[name], store)

    def stage(name: str, adapters: tuple[Stage, ...] = ()) -> Stage:
        further = [f"{name}.{key}" for key in recipe.stages[name].further_feeds]
        builds_on = [each.fingerprint for each in adapters] + list(map(fingerprints.stage, further))
        return Stage(
            name=name,
            feeds=tuple(map(feed, [name, *further])),
            backbone=backbone,
            seed=recipe.seed,
            reduction_factor=recipe.reduction_factor,
            folder=run.stage(name, fingerprints.stage(name, builds_on)),
            adapters=adapters,
        )

    adapters = tuple(stage(name) for name in sorted(recipe.adapters))
    return stage(JOINT if recipe.joint else CONSOLIDATE, adapters)


def _find_backbone(recipe: Recipe, run: RunFolder, origin: Origin) -> Backbone:
    if run.root.is_local and Path(recipe.backbone).is_relative_to(run.model.path):
        raise InputError(f"backbone: it lies in {run.model}, which this run replaces.")
    # Imported only now, so that a wrong key or path is reported without waiting for transformers.
    from keblm_ray.model.shipping import open_backbone

    backbone = open_backbone(recipe.backbone, origin.revision(recipe.backbone, recipe.revision))
    if recipe.method == "contrastive" and not recipe.joint:
        backbone = replace(backbone, stated_pooling=_stated_pooling(backbone, origin))
    if backbone.revision is None:
        return replace(backbone, copy=run.backbones / backbone.fingerprint)
    origin.keep_revision(recipe.backbone, recipe.revision, backbone.revision)
    return backbone


def _stated_pooling(backbone: Backbone, origin: Origin) -> Pooling | None:
    from keblm_ray.model.pooling import stated_pooling  # Only now: it imports the hub's client.

    if backbone.revision is None:
        return stated_pooling(backbone.name, None)
    if backbone.revision not in origin.poolings:
        origin.poolings[backbone.revision] = stated_pooling(backbone.name, backbone.revision)
    return origin.poolings[backbone.revision]


def _check_backbone(recipe: Recipe, backbone: Backbone) -> None:
    for name, objective in recipe.stages.items():
        objective.check_backbone(backbone)
        for key in ("compile", "activation_checkpointing"):
            if getattr(objective, key) and not backbone.architecture.layout:
                raise InputError(
                    f"{key_of(name)}.{key}: this is only for the padding-free path, which "
                    f"{backbone.name} cannot take."
                )


def _check_fused_adapters_remain(consolidation: Stage) -> None:
    """Trained again, perhaps on other hardware, an adapter is not the one that the fusion knows."""
    if consolidation.is_done or consolidation.checkpoint_file.exists():
        for adapter in consolidation.adapters:
            if not adapter.is_done:
                raise InputError(
                    f"{adapter.result_file} is gone, and the fusion was trained on that adapter. "
                    f"Put it back, or delete {consolidation.folder} too, to train both again."
                )


def _resolve(recipe: Recipe, backbone: Backbone, origin: Origin) -> Recipe:
    stages = {}
    for name, objective in recipe.stages.items():
        sources = {key: recipe.sources_of(f"{name}.{key}") for key in objective.further_feeds}
        sources["sources"] = recipe.sources_of(name)
        with_lr = origin.with_lr(objective.for_backbone(backbone), backbone.shape.width)
        stages[name] = with_lr.model_copy(update=sources)
    adapters = {name: stages.pop(name) for name in recipe.adapters}
    if len({each.vector_pooling for each in adapters.values()} - {None}) > 1:
        raise InputError("adapters: the model has one vector, so give all of them one pooling.")
    return recipe.model_copy(update={"revision": backbone.revision, "adapters": adapters, **stages})
