"""Plans a recipe's stages, and the tables and examples that they need. No Ray is started.

Each result's folder is named by a fingerprint of what determines it:

    a file's bytes, its reader's version and settings  →  raw rows
    the raw rows of all a source's files               →  tables
    tables and the settings that examples read         →  examples
    examples, backbone, settings and starting weights  →  an adapter
    the same, and all adapters or further datasets     →  the last stage

So a change redoes what lies after it, and nothing else. Stored runs depend on these formulas.

A corrected reader changes all those names, though it seldom changes all examples. So the plan also
looks for each stage under the versions that the run has used before. It keeps such a stage if the
pipeline finds its examples unchanged. Deleted examples are built again from the earlier tables, and
without those the stage trains again, since it may have learnt from misread rows.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any, Self

from keblm_ray.config.settings import Versioned
from keblm_ray.data.building import build_examples
from keblm_ray.data.prepared_source import PlannedInput, PreparedSource
from keblm_ray.data.shards import Build
from keblm_ray.errors import InputError, blaming
from keblm_ray.model.backbone import Backbone
from keblm_ray.model.manifest import MANIFEST
from keblm_ray.objectives.base import Objective
from keblm_ray.pretrain.start import Start, find_start
from keblm_ray.runs import migrate
from keblm_ray.runs.examples import ExampleStore
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.metadata import RunMetadata, source_kind
from keblm_ray.runs.recipe import Recipe, key_of
from keblm_ray.runs.stage import Stage, StageDataset
from keblm_ray.sources.base import Input, Source
from keblm_ray.store import fingerprint, thread_map
from keblm_ray.tasks.evaluator import Evaluator, held_out_names
from keblm_ray.tasks.grid import load_evaluators
from keblm_ray.trackers.processes import require_trackers

log = logging.getLogger(__name__)

SHARE_OF_STEPS, FEWEST_STEPS, SHARE_OF_RATE = 1 / 4, 30, 1 / 3
"""These are the defaults of a stage that continues an earlier one. Stored runs depend on them."""


@dataclass(frozen=True)
class DataVersion:
    """Names a recipe's tables, under one version of each reader and objective."""

    versions: dict[str, int]
    """Holds the version of each kind, where that is not today's."""
    tables: dict[str, PreparedSource]

    def without(self, inputs: dict[str, list[Input]], run: RunFolder) -> Self:
        tables = dict(self.tables)
        for name, unwanted in inputs.items():
            kept = [input for input in tables[name].inputs if input.files not in unwanted]
            tables[name] = _name_tables(tables[name].source, kept, run)
        return replace(self, tables=tables)


@dataclass(frozen=True)
class EarlierStage:
    """Describes a stage that began before one of its readers, or its objective, was corrected."""

    name: str
    data: DataVersion
    corrected: dict[str, Versioned]
    """These sources or objectives, by their recipe keys, have been corrected since."""
    uncompared: dict[str, tuple[StageDataset, StageDataset]]
    """Pairs each earlier dataset with today's, under its key in `RunMetadata.same_examples`."""
    why_stale: str | None
    """Says why the stage trains again. Without a reason, the plan keeps it."""


@dataclass
class Plan:
    """Lists all that a run has to make, and where each result is stored."""

    recipe: Recipe
    """It has every default filled in that does not depend on the cluster."""
    run: RunFolder
    metadata: RunMetadata
    backbone: Backbone
    objectives: dict[str, Objective]
    """Each dataset has one, under its name."""
    data_versions: list[DataVersion]
    """Today's version comes first, and then any that the run has used before."""
    tasks: list[Evaluator]
    excluded: frozenset[str]
    """No stage may read these names."""
    start: Start | None = None
    note: str = ""
    """Tells the user what becomes of the sources' new files."""
    final: Stage = field(init=False)
    """It is the consolidation, which holds the adapters' stages, or else the only stage."""
    earlier_stages: list[EarlierStage] = field(init=False)

    def __post_init__(self) -> None:
        self.choose_stages()

    @property
    def tables(self) -> dict[str, PreparedSource]:
        return self.data_versions[0].tables

    @property
    def adapters(self) -> tuple[Stage, ...]:
        """Lists the stages before the last."""
        return (*self.final.adapters, *filter(None, [self.final.finder]))

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (*self.adapters, self.final)

    @property
    def datasets(self) -> list[StageDataset]:
        return [dataset for stage in self.stages for dataset in stage.datasets]

    @property
    def is_done(self) -> bool:
        return all(stage.is_done for stage in self.stages)

    @property
    def uncompared(self) -> list[EarlierStage]:
        """Lists the earlier stages that are kept only until their examples have been compared."""
        return [stage for stage in self.earlier_stages if stage.uncompared and not stage.why_stale]

    @property
    def stale(self) -> list[EarlierStage]:
        return [stage for stage in self.earlier_stages if stage.why_stale]

    def example_builds(self) -> dict[str, Build]:
        """Returns a build for each dataset that lacks its examples. The tables must be there."""
        missing = {data.store.folder.name: data for data in self.datasets if not data.store.is_done}
        return {data.name: self.example_build(data, self.tables) for data in missing.values()}

    def example_build(self, dataset: StageDataset, tables: dict[str, PreparedSource]) -> Build:
        sources = [tables[name] for name in self.recipe.sources_of(dataset.name)]
        naming = [tables[name] for name in self.recipe.name_sources_of(dataset.name)]
        return build_examples(dataset, sources, naming, self.excluded)

    def earlier_tables(self, dataset: str, data: DataVersion) -> dict[str, PreparedSource]:
        """Returns those of a dataset's tables that an earlier reader made, and today's cannot."""
        names = self.recipe.sources_of(dataset) + self.recipe.name_sources_of(dataset)
        return {
            name: data.tables[name]
            for name in names
            if data.tables[name].folder != self.tables[name].folder
        }

    def unused_keys(self, stage: str) -> set[str]:
        """Returns a stage's keys that are newer than the run, and that the user has left alone."""
        objective, kind = self.objectives[stage], _objective_kind(self.recipe, stage)
        keys = set(dict(objective))
        return keys.intersection(self.metadata.settings[kind].added).difference(
            self.metadata.settings[kind].identity(objective, keys)
        )

    def steps(self, stage: Stage) -> int:
        """Returns a stage's length once its examples are built. Refuses one that has too few."""
        for checked in (stage, *stage.adapters):
            for dataset in checked.datasets:
                self._check_examples(dataset, checked)
        objective, steps = stage.objective, self._usual_steps(stage)
        if not stage.start or objective.steps or objective.epochs:
            return steps
        share = max(SHARE_OF_STEPS, *map(_share_of_new_rows, (stage, *stage.adapters)))
        return max(math.ceil(share * steps), min(FEWEST_STEPS, steps))

    def _usual_steps(self, stage: Stage) -> int:
        """Returns the length that a stage would have if all stages started from new weights."""
        adapters = list(map(self._usual_steps, stage.adapters))
        return stage.objective.total_steps(stage.store.counts().train, adapters)

    def choose_stages(self) -> None:
        """Sets `final` and `earlier_stages`. Call it again once examples have been compared."""
        self.earlier_stages = []
        *names, last = self.recipe.stages
        self.final = self._choose_stage(last, tuple(map(self._choose_stage, sorted(names))))

    def _choose_stage(self, name: str, adapters: tuple[Stage, ...] = ()) -> Stage:
        """Returns the stage with today's examples, in an earlier stage's folder if that is kept."""
        today, *before = self.data_versions
        stage = self._stage(name, today, adapters)
        if not before or stage.has_begun:
            return stage
        candidates: dict[str, tuple[Stage, DataVersion]] = {}
        for data in before:
            candidate = self._stage(name, data, adapters)
            candidates.setdefault(candidate.fingerprint, (candidate, data))
        begun = {
            candidate.folder: self._earlier_stage(candidate, stage, data)
            for candidate, data in candidates.values()
            if candidate.has_begun
        }
        if not begun:
            return stage
        folder = max(begun, key=lambda folder: not begun[folder].why_stale)
        self.earlier_stages.append(begun[folder])
        return stage if begun[folder].why_stale else replace(stage, folder=folder)

    def _earlier_stage(self, earlier: Stage, stage: Stage, data: DataVersion) -> EarlierStage:
        sources: dict[str, Versioned] = {}
        objectives: dict[str, Versioned] = {}
        uncompared, differs, gone = {}, False, None
        for before, now in zip(earlier.datasets, stage.datasets, strict=True):
            tables = self.earlier_tables(now.name, data)
            sources |= {f"sources.{name}": self.recipe.sources[name] for name in tables}
            if _objective_kind(self.recipe, now.name) in data.versions:
                objectives[key_of(now.name)] = now.objective
            key = f"{before.store.folder.name}:{now.store.folder.name}"
            if key in self.metadata.same_examples:
                differs |= not self.metadata.same_examples[key]
            elif before.store != now.store:
                store = self._surviving_copy(before.store)
                uncompared[key] = replace(before, store=store), now
                if not store.is_done and not all(source.is_done for source in tables.values()):
                    gone = store.folder

        corrected, why_stale = objectives or sources, None
        cause = f"the correction of {' and '.join(corrected)}"
        # An objective's correction may be to its loss, which equal examples would not show.
        if differs or objectives:
            why_stale = f"{cause} changes it."
        elif gone:
            why_stale = (
                f"{cause} may change it, and neither its examples nor their tables are left to "
                f"tell. To have them compared, first put back {gone}."
            )
        return EarlierStage(stage.name, data, corrected, uncompared, why_stale)

    def _surviving_copy(self, store: ExampleStore) -> ExampleStore:
        """Stands in for deleted examples with those that a previous correction found equal."""
        pairs = (key.split(":") for key, is_same in self.metadata.same_examples.items() if is_same)
        names = [later for earlier, later in pairs if earlier == store.folder.name]
        copies = [store, *(ExampleStore(self.run.examples / name) for name in names)]
        return next((copy for copy in copies if copy.is_done), store)

    def _stage(self, name: str, data: DataVersion, adapters: tuple[Stage, ...]) -> Stage:
        further = [f"{name}.{key}" for key in self.recipe.stages[name].extra_datasets]
        builds_on = [adapter.fingerprint for adapter in adapters]
        builds_on += [self._stage_fingerprint(dataset, data) for dataset in further]
        start = self.start.of_stage(name) if self.start and name in self._continued else None
        builds_on += [start.fingerprint] if start else []
        return Stage(
            name=name,
            datasets=tuple(self._dataset(dataset, data) for dataset in (name, *further)),
            backbone=self.backbone,
            seed=self.recipe.seed,
            reduction_factor=self.recipe.reduction_factor,
            folder=self.run.stage(name, self._stage_fingerprint(name, data, builds_on)),
            adapters=tuple(stage for stage in adapters if not stage.objective.finds_mentions),
            finder=next((stage for stage in adapters if stage.objective.finds_mentions), None),
            start=start,
        )

    @cached_property
    def _continued(self) -> dict[str, dict[str, int]]:
        """Holds the earlier `table_rows` of each stage that starts from an earlier one."""
        if not self.start:
            return {}
        return {name: self.start.table_rows(name) for name in self.start.stages(self.recipe)}

    def _dataset(self, name: str, data: DataVersion) -> StageDataset:
        objective, salt = self.objectives[name], self.metadata.example_salts.get(name, {})
        settings = self._identity(name, objective.example_keys(), data)
        settings |= {key: salt[key] for key in objective.loss_keys & salt.keys()}
        folder = self.run.examples / self._data_fingerprint(name, settings, data)
        return StageDataset(name, objective, ExampleStore(folder), self._continued.get(name, {}))

    def _stage_fingerprint(
        self, dataset: str, data: DataVersion, builds_on: Sequence[str] = ()
    ) -> str:
        objective = self.objectives[dataset]
        settings = self._identity(dataset, objective.example_keys() | objective.loss_keys, data)
        return fingerprint(
            dataset,
            self._identity(dataset, objective.learning_keys(), data),
            self._data_fingerprint(dataset, settings, data),
            [self.backbone.fingerprint, self.recipe.seed, self.recipe.reduction_factor],
            list(builds_on),
        )

    def _data_fingerprint(self, dataset: str, settings: dict[str, Any], data: DataVersion) -> str:
        objective = self.objectives[dataset]
        groups = self.recipe.sources_of(dataset), self.recipe.name_sources_of(dataset)
        tables = (sorted(data.tables[name].folder.name for name in names) for names in groups)
        settings = settings | objective.fingerprint_extra
        if self.excluded and objective.reads_names:
            settings["_excluded"] = self._excluded_identity
        if earlier_rows := self._continued.get(dataset):
            settings["_earlier_rows"] = earlier_rows
        return fingerprint(settings, *tables)

    @cached_property
    def _excluded_identity(self) -> list[str]:
        data = [task.data for task in self.tasks]
        return migrate.excluded_names(self.excluded, data, self.metadata.first_format)

    def _identity(self, dataset: str, keys: set[str], data: DataVersion) -> dict[str, Any]:
        objective, kind = self.objectives[dataset], _objective_kind(self.recipe, dataset)
        version = data.versions.get(kind, objective.version)
        return self.metadata.settings[kind].identity(objective, keys, version)

    def _check_examples(self, dataset: StageDataset, stage: Stage) -> None:
        objective, counts = dataset.objective, dataset.store.counts()
        key, sources = key_of(dataset.name), ", ".join(self.recipe.sources_of(dataset.name))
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


def make_plan(recipe: Recipe, run: RunFolder, metadata: RunMetadata | None = None) -> Plan:
    """Plans by the run's metadata or the given, and adds to it what has not been used before."""
    require_trackers(recipe.trackers)
    metadata = metadata or run.metadata()
    try:
        tasks = load_evaluators(recipe.evaluate, "dev")
    except InputError as error:
        raise InputError(f"evaluate: {error}") from None
    run = as_private_as_inputs(run, recipe, tasks)
    start = find_start(recipe, run, metadata)
    if start and start.origin:
        run = run.as_private_as([start.origin / MANIFEST])
        start = replace(start, run=run)
    tables = plan_tables(recipe, run, metadata)
    sources = {name: prepared.source for name, prepared in tables.items()}
    recipe = metadata.kept("recipe", recipe).fill(recipe).model_copy(update={"sources": sources})
    excluded = frozenset(held_out_names(tasks) if recipe.exclude_task_names else ())
    backbone = _find_backbone(recipe, run, metadata, start)
    open_rates = {name for name, objective in recipe.stages.items() if not objective.lr}
    recipe = _resolve_stages(recipe, backbone, run, metadata)
    if start:
        start.check(recipe, backbone)
        recipe = _with_lower_rates(recipe, open_rates.intersection(start.stages(recipe)))
    objectives = {}
    for name, objective in recipe.datasets.items():
        kept = metadata.kept(_objective_kind(recipe, name), objective)
        kept.use_version(objective.version)
        objectives[name] = kept.fill(objective)
    data = [DataVersion({}, tables), *_earlier_data(recipe, tables, run, metadata)]
    plan = Plan(recipe, run, metadata, backbone, objectives, data, tasks, excluded, start)
    if not recipe.take_new_files:
        plan = _without_new_files(plan)
    _check_fused_adapters_remain(plan.final)
    return plan


def as_private_as_inputs(run: RunFolder, recipe: Recipe, tasks: Sequence[Evaluator]) -> RunFolder:
    """Returns the run, whose copies are no more readable than its sources and its tasks' files."""
    for name, source in recipe.sources.items():
        with blaming(f"sources.{name}.path"):
            run = run.as_private_as(source.locations())
    return run.as_private_as(file for task in tasks for file in task.data.input_files())


def plan_tables(recipe: Recipe, run: RunFolder, metadata: RunMetadata) -> dict[str, PreparedSource]:
    """Finds each source's files, and names the tables that today's reader makes of them."""
    tables = {}
    for name, given in recipe.sources.items():
        kept = metadata.kept_source(given)
        kept.use_version(given.version)
        source = kept.fill(given)
        with blaming(f"sources.{name}.path"):
            inputs = source.inputs()
            if any(run.holds(file.location) for input in inputs for file in input):
                raise InputError(f"it takes in files that the run stores in {run.root}. Narrow it.")
            settings = kept.identity(source, source.content_keys(), source.version)
            tables[name] = _plan_source(source, inputs, settings, run)
    return tables


def table_builds(tables: dict[str, PreparedSource]) -> dict[str, Build]:
    """Returns a build for each source that is new or has changed."""
    missing = {source.folder.name: name for name, source in tables.items() if not source.is_done}
    return {name: tables[name].build() for name in missing.values()}


def _plan_source(
    source: Source, inputs: list[Input], settings: dict[str, Any], run: RunFolder
) -> PreparedSource:
    plan_input = partial(
        PlannedInput.of, settings=settings, parsed=run.parsed, may_skip=source.skip_bad_files
    )
    return _name_tables(source, thread_map(plan_input, inputs), run)


def _name_tables(source: Source, inputs: list[PlannedInput], run: RunFolder) -> PreparedSource:
    parsed = [input.folder.name for input in inputs]
    folder = run.tables / fingerprint(parsed, source.namespace, source.skip_bad_files)
    return PreparedSource(source, inputs, folder)


def _share_of_new_rows(stage: Stage) -> float:
    """Tells how much of a stage's table the earlier stage cannot have seen, by their sizes."""
    table = stage.objective.table
    earlier = stage.datasets[0].earlier_rows.get(table)
    return 1 - earlier / stage.store.counts().table_rows[table] if earlier else 0


def _objective_kind(recipe: Recipe, dataset: str) -> str:
    """Returns the name under which the run keeps the settings of a dataset's objective."""
    if dataset in recipe.adapters:
        return f"{recipe.method}.{dict(recipe.adapters[dataset])['objective']}"
    return dataset if recipe.joint else f"{recipe.method}.{dataset}"


def _earlier_data(
    recipe: Recipe, tables: dict[str, PreparedSource], run: RunFolder, metadata: RunMetadata
) -> Iterator[DataVersion]:
    """Yields each mix of the versions that the run has used, but for today's, the latest first."""
    today = {source_kind(source): source.version for source in recipe.sources.values()}
    for name, objective in recipe.datasets.items():
        today[_objective_kind(recipe, name)] = objective.version
    planned: dict[tuple[str, str], PreparedSource] = {}

    def earlier_tables(name: str, version: int, with_new_keys: bool) -> PreparedSource:
        source = recipe.sources[name]
        kept = metadata.kept_source(source)
        keys = source.content_keys() - set(() if with_new_keys else kept.added)
        settings = kept.identity(source, keys, version)
        if (key := (name, fingerprint(settings))) not in planned:
            inputs = migrate.earlier_inputs(source, version)
            planned[key] = _plan_source(source, inputs, settings, run)
        return planned[key]

    for mix in product(*(reversed(metadata.settings[kind].versions) for kind in today)):
        versions = {kind: n for kind, n in zip(today, mix, strict=True) if n != today[kind]}
        # A corrected reader may have asked the user for a key that the earlier one lacked.
        for with_new_keys in (True, False) if versions else ():
            earlier = {
                name: earlier_tables(name, versions[source_kind(source)], with_new_keys)
                for name, source in recipe.sources.items()
                if source_kind(source) in versions
            }
            yield DataVersion(versions, tables | earlier)


def _without_new_files(plan: Plan) -> Plan:
    """Leaves out a source's new files while a stage has a checkpoint, since PubMed grows daily."""
    gained: dict[str, list[Input]] = {}
    for data, (name, known) in product(plan.data_versions, plan.metadata.inputs.items()):
        inputs = data.tables[name].inputs if name in data.tables else []
        if known and (known_names := set(known)) < {input.folder.name for input in inputs}:
            gained[name] = [input.files for input in inputs if input.folder.name not in known_names]
    if not gained:
        return plan
    versions = [data.without(gained, plan.run) for data in plan.data_versions]
    before, news = replace(plan, data_versions=versions), _describe_new_files(gained)
    planned = {stage.fingerprint for stage in plan.stages}
    affected = [stage for stage in before.stages if stage.fingerprint not in planned]
    if unfinished := [stage.name for stage in affected if stage.has_begun and not stage.is_done]:
        before.note = (
            f"{news}. Since {unfinished[0]} has a checkpoint, the run goes on with the files that "
            "it began with. To take in the new ones, run it again once it has finished, or now "
            "with take_new_files=true."
        )
        return before
    stale = {stage.name for stage in before.stale}
    if again := [stage.name for stage in affected if stage.is_done or stage.name in stale]:
        plan.note = f"{news}, and so these stages train again: {', '.join(again)}."
    return plan


def _describe_new_files(gained: dict[str, list[Input]]) -> str:
    parts = []
    for source, inputs in gained.items():
        first, *others = (file for input in inputs for file in input)
        more = f" and {len(others):,} more" if others else ""
        parts.append(f"sources.{source} has gained {first.name}{more}")
    return "; ".join(parts)


def _find_backbone(
    recipe: Recipe, run: RunFolder, metadata: RunMetadata, start: Start | None
) -> Backbone:
    if run.root.is_local and Path(recipe.backbone).is_relative_to(run.model.path):
        raise InputError(f"backbone: it lies in {run.model}, which this run replaces.")
    # Imported only now, so that a wrong key or path is reported without waiting for transformers.
    from keblm_ray.model.loader import find_backbone
    from keblm_ray.model.sentence_files import with_published_modules

    revision = metadata.revision(recipe.backbone, recipe.revision)
    if start and not recipe.revision:
        revision = start.revision_of(recipe.backbone) or revision
    backbone = find_backbone(recipe.backbone, revision)
    if metadata.first_format >= 3:
        backbone = with_published_modules(backbone)
    elif any(objective.uses_stated_pooling for objective in recipe.stages.values()):
        backbone = migrate.with_earlier_pooling(backbone, metadata.poolings)
    if backbone.revision is None:
        return replace(backbone, copy=run.backbones / backbone.fingerprint)
    metadata.pin_revision(recipe.backbone, recipe.revision, backbone.revision)
    return backbone


def _resolve_stages(
    recipe: Recipe, backbone: Backbone, run: RunFolder, metadata: RunMetadata
) -> Recipe:
    """Fills in the run's defaults, and those that depend on the backbone and on the sources."""
    stages = {}
    # A pooling that the user gives one adapter is the default of the others.
    chosen = filter(None, (dict(adapter).get("pooling") for adapter in recipe.adapters.values()))
    pooling = next(chosen, None)
    for name, given in recipe.stages.items():
        if pooling and dict(given).get("pooling", "") is None:
            given = given.model_copy(update={"pooling": pooling})
        kept = metadata.kept(_objective_kind(recipe, name), given)
        objective = kept.with_lr(kept.fill(given).for_backbone(backbone), backbone.shape.width)
        if "batch_size" not in given.model_fields_set:
            objective = _with_shared_batch(name, objective, run, metadata)
        for key in ("compile", "activation_checkpointing"):
            if getattr(given, key) and not backbone.architecture.layout:
                raise InputError(
                    f"{key_of(name)}.{key}: this is only for the padding-free path, which "
                    f"{backbone.name} cannot take."
                )
        sources = {key: recipe.sources_of(f"{name}.{key}") for key in given.extra_datasets}
        stages[name] = objective.model_copy(update=sources | {"sources": recipe.sources_of(name)})
    adapters = {name: stages.pop(name) for name in recipe.adapters}
    if len({adapter.vector_pooling for adapter in adapters.values()} - {None}) > 1:
        raise InputError("adapters: the model has one vector, so give all of them one pooling.")
    return recipe.model_copy(update={"revision": backbone.revision, "adapters": adapters, **stages})


def _with_lower_rates(recipe: Recipe, names: set[str]) -> Recipe:
    """Lowers these stages' rates. The usual peak undoes more than a short stage can make good."""
    stages = recipe.stages
    for name in names:
        lr = float(f"{SHARE_OF_RATE * dict(stages[name])['lr']:.2g}")
        stages[name] = stages[name].model_copy(update={"lr": lr})
    adapters = {name: stages.pop(name) for name in recipe.adapters}
    return recipe.model_copy(update={"adapters": adapters, **stages})


def _with_shared_batch(
    name: str, objective: Objective, run: RunFolder, metadata: RunMetadata
) -> Objective:
    """Makes a default batch size and the workers agree.

    A new stage rounds its batch up. One that has begun would train again with another batch, so it
    takes fewer workers instead.
    """
    if not objective.worker_counts(objective.batch_size) and not (run.stages / name).files():
        metadata.batch_sizes[name] = objective.default_batch_size
    size = metadata.batch_sizes.get(name, objective.batch_size)
    objective = objective.model_copy(update={"batch_size": size})
    if objective.worker_counts(size):
        return objective
    workers = max(n for n in range(1, objective.worker_range[1]) if size % n == 0)
    log.warning(f"{key_of(name)} takes {workers} workers, as it began with batches of {size}.")
    return objective.model_copy(update={"workers": workers})


def _check_fused_adapters_remain(consolidation: Stage) -> None:
    """Trained again, perhaps on other hardware, an adapter is not the one that the fusion knows."""
    if consolidation.has_begun:
        for adapter in consolidation.adapters:
            if not adapter.is_done:
                raise InputError(
                    f"{adapter.result_file} is gone, and the fusion was trained on that adapter. "
                    f"Put it back, or delete {consolidation.folder} too, to train both again."
                )
