"""From a recipe to its stages, each named by a fingerprint of what determines its result.

    a file's bytes and its format's settings  →  raw rows
    the raw rows of all a source's files      →  tables
    tables and an objective's own settings    →  examples
    examples, backbone and training settings  →  an adapter
    the same, and all the adapters            →  consolidation
    or the same, and the triples' examples    →  joint pretraining

So a change redoes what lies after it, and nothing else. Nothing here starts Ray.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from keblm_ray.data.building import build_examples
from keblm_ray.data.examples import ExampleStore
from keblm_ray.data.phases import Build
from keblm_ray.data.tables import Skipped, SourceTables
from keblm_ray.errors import InputError
from keblm_ray.model.backbone import Backbone
from keblm_ray.objectives.base import Objective
from keblm_ray.objectives.training import Execution
from keblm_ray.recipe import CONSOLIDATE, JOINT, KNOWLEDGE, Recipe, key_of
from keblm_ray.run_folder import RunFolder
from keblm_ray.settings import fingerprint
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.files import signature
from keblm_ray.stage import Stage


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    """With every default filled in that does not depend on the cluster."""
    run: RunFolder
    tables: dict[str, SourceTables]
    final: Stage
    """Consolidation, or joint pretraining."""

    @property
    def adapters(self) -> tuple[Stage, ...]:
        return self.final.adapters

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (*self.adapters, self.final)

    @property
    def feeds(self) -> list[Stage]:
        return [feed for stage in self.stages for feed in stage.feeds]

    def example_builds(self) -> dict[str, Build]:
        """For the stages that lack their examples, once the tables are there."""
        missing = {s.examples.name: s for s in self.feeds if not ExampleStore(s.examples).is_done}
        return {
            stage.name: build_examples(
                ExampleStore(stage.examples),
                stage.objective,
                [self.tables[name] for name in self.recipe.sources_of(stage.name)],
                [self.tables[name] for name in self.recipe.namers_of(stage.name)],
            )
            for stage in missing.values()
        }

    def steps(self, stage: Stage) -> int:
        """Known once the stage's examples are prepared. Refuses a stage that has too few."""
        for feed in stage.feeds:
            self._check_examples(feed, stage)
        steps = stage.objective.total_steps(ExampleStore(stage.examples).counts().train)
        if not stage.objective.adam_steps(steps):
            raise InputError(f"joint.sgd_steps: they leave Adam none of the {steps:,} steps.")
        return steps

    def _check_examples(self, feed: Stage, stage: Stage) -> None:
        objective, counts = feed.objective, ExampleStore(feed.examples).counts()
        key, sources = key_of(feed.name), ", ".join(self.recipe.sources_of(feed.name))
        if not counts.train or not counts.held_out:
            dropped = "".join(f" Dropped: {n:,} ({why})." for why, n in counts.dropped.items())
            raise InputError(
                f"{key}: the {objective.table} of {sources} give {counts.train:,} examples to "
                f"train on and {counts.held_out:,} to hold out, and it needs both.{dropped}"
            )
        if counts.train < objective.examples_per_step:
            raise InputError(
                f"{key_of(stage.name)}.batch_size: {stage.objective.batch_size:,} takes more than "
                f"the {counts.train:,} training examples that {sources} can give. Lower it."
            )


def plan_tables(recipe: Recipe, run: RunFolder) -> dict[str, SourceTables]:
    tables = {}
    for name, source in recipe.sources.items():
        try:
            tables[name] = _tables_of(source, run)
        except (InputError, OSError) as error:
            raise InputError(f"sources.{name}.path: {error}") from None
    return tables


def table_builds(tables: dict[str, SourceTables]) -> dict[str, Build]:
    """For the sources that are new or changed."""
    missing = {each.folder.name: name for name, each in tables.items() if not each.is_done}
    return {name: tables[name].build() for name in missing.values()}


def _tables_of(source: Source, run: RunFolder) -> SourceTables:
    settings = source.content_keys()
    inputs = source.inputs()
    if any(run.holds(file) for input in inputs for file in input):
        raise InputError(f"it takes in files that the run stores in {run.root}. Narrow it.")

    def fingerprint_of(input: Input) -> str:
        content = fingerprint(settings, *map(signature, input))
        skipped = source.skip_bad_files and Skipped.find(Skipped.file(run.parsed(content)))
        # A download that mends a file may leave its signature as it was.
        if skipped and skipped != (now := Skipped.now(input)):
            return fingerprint(content, now.changed)
        return content

    with ThreadPoolExecutor(16) as pool:  # An object store is slow to answer.
        parsed = list(pool.map(fingerprint_of, inputs))
    identity = fingerprint(parsed, source.namespace, source.skip_bad_files)
    folders = map(run.parsed, parsed)
    return SourceTables(source, list(zip(inputs, folders, strict=True)), run.tables(identity))


def make_plan(recipe: Recipe, run: RunFolder) -> Plan:
    tables = plan_tables(recipe, run)
    if run.root.is_local and Path(recipe.backbone).is_relative_to(run.model.path):
        raise InputError(f"backbone: it lies in {run.model}, which this run replaces.")
    # Imported only now, so that a wrong key or path is reported without waiting for transformers.
    from keblm_ray.model.loading import find_backbone
    from keblm_ray.model.shipping import fetch_backbone

    if "://" in recipe.backbone:
        backbone = fetch_backbone(recipe.backbone)
    else:
        backbone = find_backbone(recipe.backbone, recipe.revision)
    if backbone.revision is None:
        backbone = replace(backbone, copy=run.backbone(backbone.fingerprint))
    _check_architecture(recipe, backbone)
    recipe = _resolve(recipe, backbone)

    def stage(name: str, adapters: tuple[Stage, ...] = (), knowledge: Stage | None = None) -> Stage:
        objective = recipe.feeds[name]
        examples = fingerprint(
            objective.model_dump(mode="json", include=objective.example_keys()),
            sorted(tables[source].folder.name for source in recipe.sources_of(name)),
            sorted(tables[source].folder.name for source in recipe.namers_of(name)),
        )
        unused = {"sources", "knowledge", *Execution.model_fields}
        unused.add("epochs" if objective.steps else "steps")
        identity = fingerprint(
            name,
            objective.model_dump(mode="json", exclude=unused),
            examples,
            [backbone.fingerprint, recipe.seed, recipe.reduction_factor],
            [each.fingerprint for each in (*adapters, knowledge) if each],
        )
        return Stage(
            name=name,
            objective=objective,
            backbone=backbone,
            seed=recipe.seed,
            reduction_factor=recipe.reduction_factor,
            fingerprint=identity,
            examples=run.examples(examples),
            folder=run.stage(name, identity),
            adapters=adapters,
            knowledge=knowledge,
        )

    if recipe.joint:
        knowledge = stage(KNOWLEDGE) if KNOWLEDGE in recipe.feeds else None
        return Plan(recipe, run, tables, stage(JOINT, knowledge=knowledge))
    adapters = tuple(stage(name) for name in sorted(recipe.adapters))
    consolidation = stage(CONSOLIDATE, adapters)
    _check_fused_adapters_remain(consolidation)
    return Plan(recipe, run, tables, consolidation)


def _check_architecture(recipe: Recipe, backbone: Backbone) -> None:
    from keblm_ray.model.pretraining import HEADS

    if recipe.joint and backbone.architecture not in HEADS:
        raise InputError(
            f"backbone: joint pretraining needs the sentence-pair head of BERT or ALBERT, and "
            f"{backbone.name} is a {backbone.architecture} model."
        )
    for name, objective in recipe.stages.items():
        for key in ("compile", "activation_checkpointing"):
            if getattr(objective, key) and not backbone.padding_free:
                raise InputError(
                    f"{key_of(name)}.{key}: this is only for BERT, RoBERTa and ALBERT, and "
                    f"{backbone.name} is another architecture."
                )


def _check_fused_adapters_remain(consolidation: Stage) -> None:
    """Trained again, perhaps on other hardware, an adapter is not the one that the fusion knows."""
    if consolidation.is_done or consolidation.checkpoint_file.exists():
        for adapter in consolidation.adapters:
            if not adapter.is_done:
                raise InputError(
                    f"{adapter.folder} is gone, and the fusion was trained on it. Put it back, or "
                    f"delete {consolidation.folder} too, to train both again."
                )


def _resolve(recipe: Recipe, backbone: Backbone) -> Recipe:
    def resolved(name: str) -> Objective:
        objective = recipe.stages[name]
        lr = objective.lr or objective.default_lr(backbone.shape.width)
        return objective.model_copy(update={"lr": lr, "sources": recipe.sources_of(name)})

    stages: dict[str, object]
    if recipe.joint:
        knowledge = recipe.sources_of(KNOWLEDGE) if KNOWLEDGE in recipe.feeds else []
        stages = {JOINT: resolved(JOINT).model_copy(update={"knowledge": knowledge})}
    else:
        adapters = {name: resolved(name) for name in recipe.adapters}
        stages = {"adapters": adapters, CONSOLIDATE: resolved(CONSOLIDATE)}
    return recipe.model_copy(update={"revision": backbone.revision, **stages})
