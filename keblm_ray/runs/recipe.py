"""Defines the typed recipe, and checks all that can be checked without reading the data."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)
from torch import nn

from keblm_ray.config.settings import (
    Context,
    KeysFile,
    Name,
    PathOrUri,
    Settings,
    key_error,
    override,
    read_yaml,
    validate,
)
from keblm_ray.config.training import Count, Trackers
from keblm_ray.errors import blaming
from keblm_ray.objectives.base import Objective
from keblm_ray.objectives.joint import Joint
from keblm_ray.objectives.presets import OBJECTIVES, PRESETS, Method, objective_class
from keblm_ray.sources import FORMATS
from keblm_ray.sources.base import Source

CONSOLIDATE, JOINT = "consolidate", "joint"
DEFAULT_METHOD: Method = "contrastive"
EXECUTION_KEYS = ("device", "cpus_per_worker", "take_new_files", "trackers")
"""These keys of a recipe say where and how it is run, and not what is learned."""


def _free_name(name: str) -> str:
    # `adapters` keeps adapters in a ModuleDict, whose keys cannot also be its attributes.
    if name.lower() in (CONSOLIDATE, JOINT) or hasattr(nn.ModuleDict(), name):
        raise ValueError("this name is reserved; choose another")
    return name


def _source(given: object, info: ValidationInfo) -> Source:
    return FORMATS.class_for(given).model_validate(given, context=info.context)


def _adapter(given: object, info: ValidationInfo) -> Objective:
    name = OBJECTIVES.class_for(given).model_fields["objective"].default
    return _by_method(lambda method: objective_class(name, method), given, info)


def _consolidation(given: object, info: ValidationInfo) -> Objective:
    return _by_method(lambda method: PRESETS[method][CONSOLIDATE], given, info)


def _by_method(
    class_of: Callable[[Method], type[Objective]], given: object, info: ValidationInfo
) -> Objective:
    """Validates a stage by the recipe's method, and says so if a key is another method's."""
    method = info.data.get("method", DEFAULT_METHOD)
    kind = class_of(method)
    for key, other in product(given if isinstance(given, dict) else (), PRESETS):
        if key not in kind.model_fields and key in class_of(other).model_fields:
            raise key_error(
                key,
                f"this key belongs to the {other} method, and the recipe's is {method}. Remove it, "
                f"or write `method: {other}`, which sets the losses of all adapters",
            )
    return kind.model_validate(given, context=info.context)


AdapterName = Annotated[Name, AfterValidator(_free_name)]
AnySource = Annotated[SerializeAsAny[Source], BeforeValidator(_source)]
AnyAdapter = Annotated[SerializeAsAny[Objective], BeforeValidator(_adapter)]
AnyConsolidation = Annotated[SerializeAsAny[Objective], BeforeValidator(_consolidation)]


class Recipe(Settings):
    """Names the backbone, the sources, and the stages that train on them."""

    backbone: Annotated[str, Field(min_length=1)]
    """The encoder to start from: a name on the Hugging Face Hub, a folder, or a folder's URI."""
    revision: str | None = None
    """The hub's branch, tag or commit. A run's own `recipe.yaml` has the commit that it used."""
    start_from: PathOrUri | None = None
    """An earlier run, or its model, on the same backbone. Adapters of the same name start from its
    weights, and by default make a quarter of their usual steps, at a third of their usual rate."""
    sources: Annotated[dict[Name, AnySource], Field(min_length=1)]
    """The data, under names that you choose."""
    method: Method = DEFAULT_METHOD
    """The preset of the adapters' losses: `contrastive`, or `keblm` for the paper's. No other key
    changes it."""
    adapters: Annotated[dict[AdapterName, AnyAdapter], Field(min_length=1)] = Field({})
    """The adapters, under names that you choose. Each needs an `objective`."""
    consolidate: AnyConsolidation = Field({}, validate_default=True)
    """The stage that fuses the adapters."""
    joint: Joint | None = None
    """The stage that trains the whole model, in place of `adapters` and `consolidate`."""

    evaluate: list[PathOrUri] = Field([])
    """The files of `linking` or `similarity` tasks, or folders of them. Their dev splits are scored
    without fine-tuning, for the backbone, each adapter and the model."""
    exclude_task_names: bool = False
    """Keep those tasks' dev and test mentions out of pretraining, if a source has them as names
    and their own dictionary does not."""

    trackers: Trackers = Field([])
    """The trackers that also get the curves, settings and final scores: `mlflow` and `wandb`. Each
    needs the extra of its name."""

    reduction_factor: Count = 4
    """The factor by which an adapter is narrower than the backbone."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """The seed of initial weights, order, masks, negatives and dropout."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device is `cuda`, `cpu`, or `auto` for GPUs where there are any."""
    cpus_per_worker: Annotated[PositiveFloat, Field(ge=0.01)] = 0.25
    """The CPUs that a worker reserves where there are no GPUs. Below 1, workers share a core."""
    take_new_files: bool = Field(False, exclude=True)
    """Take in a source's new files, or the new weights of `start_from`, at once, though a stage
    must then leave its checkpoint."""

    @property
    def stages(self) -> dict[str, Objective]:
        """Gives the objective of each stage, by the stage's name."""
        if self.joint:
            return {JOINT: self.joint}
        if all(adapter.finds_mentions for adapter in self.adapters.values()):
            return dict(self.adapters)  # There is nothing to fuse.
        return {**self.adapters, CONSOLIDATE: self.consolidate}

    @property
    def datasets(self) -> dict[str, Objective]:
        """Gives the objective of each stage and further dataset, such as `joint.knowledge`."""
        datasets = self.stages
        for stage, objective in self.stages.items():
            datasets |= {
                f"{stage}.{key}": dataset for key, dataset in objective.extra_datasets.items()
            }
        return datasets

    @property
    def other_keys(self) -> set[str]:
        """Lists the keys that do not apply, such as the adapters' in a joint recipe."""
        if self.joint:
            return {"adapters", CONSOLIDATE, "reduction_factor", "method"}
        return {JOINT, CONSOLIDATE} - self.stages.keys()

    @property
    def used_sources(self) -> list[str]:
        """Lists the sources that some dataset reads, in the recipe's order."""
        used = set[str]().union(*map(self.sources_of, self.datasets))
        used.update(*map(self.name_sources_of, self.datasets))
        return [name for name in self.sources if name in used]

    def sources_of(self, dataset: str) -> list[str]:
        """Returns the sources that a dataset's examples are made from."""
        objective = self.datasets[dataset]
        if objective.sources is not None:
            return list(dict.fromkeys(objective.sources))
        tables = self._usable_tables(objective, self.sources)
        return [name for name in self.sources if self._has(name, tables)]

    def name_sources_of(self, dataset: str) -> list[str]:
        """Returns the further sources that only name the concepts which the dataset's mention."""
        if self.datasets[dataset].table in ("names", "documents"):
            return []
        sources = [self.sources[name] for name in self.sources_of(dataset)]
        unnamed = {source.namespace for source in sources if source.needs_names}
        unnamed -= {source.namespace for source in sources if source.gives_names}
        return [
            name
            for name, source in self.sources.items()
            if source.namespace in unnamed and source.gives_names
        ]

    @field_validator("method", mode="before")
    @classmethod
    def _null_is_the_default(cls, method: object) -> object:
        return DEFAULT_METHOD if method is None else method

    @field_validator("evaluate", mode="before")
    @classmethod
    def _one_task_is_a_list(cls, paths: object) -> object:
        return [paths] if isinstance(paths, str) else paths

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if not self.joint and not self.adapters:
            raise ValueError("adapters: this key is required, or else joint")
        if self.joint and (odd := sorted(self.other_keys & self.model_fields_set - {"method"})):
            raise ValueError(
                f"{odd[0]}: a joint recipe has no adapters. To combine the two, make its model "
                "the backbone of a second recipe"
            )
        if self.joint and self.start_from:
            raise ValueError(
                "start_from: it is for adapters. To train a joint model further, make its model "
                "folder the backbone"
            )
        if self.exclude_task_names and not self.evaluate:
            raise ValueError("exclude_task_names: it needs the tasks, under evaluate")
        for name, source in self.sources.items():
            with blaming(f"sources.{name}.path"):
                _ = source.provides  # Some formats look at their files to know.
        return self

    @model_validator(mode="after")
    def _joint_without_triples_trains_on_text(self) -> Self:
        has_triples = any(self._has(name, ["triples"]) for name in self.sources)
        if not self.joint or self.joint.knowledge is not None or has_triples:
            return self
        return self.model_copy(update={JOINT: self.joint.model_copy(update={"knowledge": []})})

    @model_validator(mode="after")
    def _stages_can_run(self) -> Self:
        for dataset, objective in self.datasets.items():
            self._check_sources(dataset, objective)
        if len(finders := [name for name, a in self.adapters.items() if a.finds_mentions]) > 1:
            raise ValueError(
                f"adapters.{finders[1]}: a model has one adapter for mentions. Give {finders[0]} "
                "the sources of both, or train two models"
            )
        for stage, objective in self.stages.items():
            is_given = "batch_size" in objective.model_fields_set  # The plan adapts a default.
            if is_given and not objective.worker_counts(objective.batch_size):
                workers = " to ".join(map(str, dict.fromkeys(objective.worker_range)))
                raise ValueError(
                    f"{key_of(stage)}.workers: {workers} workers cannot share a "
                    f"batch_size of {objective.batch_size} evenly"
                )
        return self

    def _check_sources(self, dataset: str, objective: Objective) -> None:
        key = key_of(dataset)
        if dataset in self.stages:
            key += "." + objective.sources_key
        table = " or ".join(objective.accepts)
        if not self.sources_of(dataset):
            formats = FORMATS.loadable().items()
            able = ", ".join(name for name, kind in formats if objective.table in kind.tables)
            raise ValueError(f"{key}: it needs a source with a {table} table (formats: {able})")
        for name in self.sources_of(dataset):
            if name not in self.sources:
                raise ValueError(f"{key}: {name} is none of the sources: {', '.join(self.sources)}")
        if objective.finds_mentions:
            for needed in (["names"], [objective.table, *objective.stand_ins]):
                if not any(self._has(name, needed) for name in self.sources_of(dataset)):
                    raise ValueError(
                        f"{key}: it needs the names of a vocabulary and the documents of a corpus, "
                        f"but no source has a {needed[0]} table"
                    )
        usable = self._usable_tables(objective, self.sources_of(dataset))
        for name in self.sources_of(dataset):
            source = self.sources[name]
            if not self._has(name, usable):
                tables = ", ".join(source.provides)
                problem = f"it needs a {table} table, but {name} has only {tables}"
                if table == "descriptions" and "triples" in source.provides:
                    problem += (
                        ". To make descriptions from triples, set per_concept and `method: keblm`"
                    )
                raise ValueError(f"{key}: {problem}")
            named = {other.namespace for other in self.sources.values() if other.gives_names}
            has_triples = "triples" in objective.reads and "triples" in source.provides
            if has_triples and source.needs_names and source.namespace not in named:
                raise ValueError(
                    f"{key}: {name} takes names for its ids from another source with the "
                    f"namespace {source.namespace}, and the recipe has none"
                )

    def _usable_tables(self, objective: Objective, sources: Iterable[str]) -> tuple[str, ...]:
        """Returns the tables that the objective accepts, or its stand-ins if no source has one."""
        is_there = any(self._has(name, objective.accepts) for name in sources)
        return objective.accepts if is_there else objective.stand_ins

    def _has(self, source: str, tables: Sequence[str]) -> bool:
        return not set(tables).isdisjoint(self.sources[source].provides)


def key_of(dataset: str) -> str:
    """Returns the recipe key of a stage or a further dataset, such as `adapters.synonyms`."""
    return dataset if dataset.partition(".")[0] in (CONSOLIDATE, JOINT) else f"adapters.{dataset}"


def load_recipe(
    file: KeysFile, overrides: Sequence[str] = (), context: Context | None = None
) -> Recipe:
    context = context or Context.of(file)
    recipe = validate(Recipe, override(read_yaml(file), overrides), context)
    # transformers would also find it in the working folder, which the workers do not share.
    name = Path(recipe.backbone).expanduser()
    folders = ((start / name).resolve() for start in (context.base, Path()))
    backbone = next((str(folder) for folder in folders if folder.is_dir()), recipe.backbone)
    return recipe.model_copy(update={"backbone": backbone})
