"""The typed recipe. All that can be checked without reading the data is checked here."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, Union

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    PositiveFloat,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)
from torch import nn

from keblm_ray.config.parsing import override, read_yaml, validate
from keblm_ray.config.settings import Context, Name, PathOrUri, Settings
from keblm_ray.config.training import Count
from keblm_ray.errors import InputError
from keblm_ray.objectives.base import Method, Objective
from keblm_ray.objectives.consolidation import Consolidation
from keblm_ray.objectives.contrastive_consolidation import ContrastiveConsolidation
from keblm_ray.objectives.joint import Joint
from keblm_ray.runs.methods import OBJECTIVES, implied_method
from keblm_ray.sources import FORMATS, AnySource
from keblm_ray.store import Location

CONSOLIDATE, JOINT = "consolidate", "joint"
if TYPE_CHECKING:
    AnyObjective = Objective
else:
    AnyObjective = Union[
        *dict.fromkeys(kind for own in OBJECTIVES.values() for kind in own.values())
    ]


def _free_name(name: str) -> str:
    # `adapters` keeps adapters in a ModuleDict, whose keys cannot also be its attributes.
    if name.lower() in (CONSOLIDATE, JOINT) or hasattr(nn.ModuleDict(), name):
        raise ValueError("this name is reserved; choose another")
    return name


AdapterName = Annotated[Name, AfterValidator(_free_name)]


@cache
def _adapters_by(method: Method) -> TypeAdapter[dict[str, Objective]]:
    kinds: Any = Annotated[Union[*OBJECTIVES[method].values()], Field(discriminator="objective")]
    return TypeAdapter(Annotated[dict[AdapterName, kinds], Field(min_length=1)])


class Recipe(Settings):
    value_before_added: ClassVar[dict[str, JsonValue]] = {
        "evaluate": [],
        "exclude_task_names": False,
        "take_new_files": False,
        "method": "keblm",
    }

    backbone: Annotated[str, Field(min_length=1)]
    """A name on the Hugging Face Hub, a folder, or a folder's URI."""
    revision: str | None = None
    """The hub's branch, tag or commit. A run's own `recipe.yaml` has the commit that it used."""
    sources: Annotated[dict[Name, AnySource], Field(min_length=1)]
    """The data, under names that you choose."""
    method: Method | None = None
    """How the adapters learn: `contrastive`, or `keblm` for the paper's losses. The default is
    `contrastive`, unless the recipe has a key that only `keblm` uses, a `triples` adapter, or
    `replay: 0`."""
    adapters: Annotated[dict[AdapterName, AnyObjective], Field(min_length=1)] = Field({})
    """The adapters, under names that you choose. Each needs an `objective`."""
    consolidate: ContrastiveConsolidation | Consolidation = Field(
        Consolidation(), validate_default=True
    )
    """The stage that fuses the adapters."""
    joint: Joint | None = None
    """Trains the whole model, in place of `adapters` and `consolidate`."""

    evaluate: list[PathOrUri] = Field([])
    """Files of `linking` or `similarity` tasks, or folders of them. Their dev splits are scored
    without fine-tuning, for the backbone, each adapter and the model."""
    exclude_task_names: bool = False
    """Keep those tasks' dev and test mentions out of pretraining, if a source has them as names
    and their own dictionary does not."""

    reduction_factor: Count = 4
    """How many times narrower an adapter is than the backbone."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Decides initial weights, order, masks, negatives and dropout."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cuda`, `cpu`, or `auto` for GPUs where there are any."""
    cpus_per_worker: Annotated[PositiveFloat, Field(ge=0.01)] = 0.25
    """What a worker reserves where there are no GPUs. Below 1, workers share a core."""
    take_corrections: bool = Field(False, exclude=True)
    """Redo whatever the run made with a format or an objective that was corrected since."""
    take_new_files: bool = Field(False, exclude=True)
    """Take in a source's new files at once, though a stage must then leave its checkpoint."""

    @property
    def stages(self) -> dict[str, Objective]:
        if self.joint:
            return {JOINT: self.joint}
        return {**self.adapters, CONSOLIDATE: self.consolidate}

    @property
    def feeds(self) -> dict[str, Objective]:
        """Every set of examples: each stage's own, and any further ones, as `joint.knowledge`."""
        feeds = self.stages
        for stage, objective in self.stages.items():
            feeds |= {f"{stage}.{key}": each for key, each in objective.further_feeds.items()}
        return feeds

    @property
    def other_keys(self) -> set[str]:
        """Those of the kind of recipe that this is not."""
        return {"adapters", CONSOLIDATE, "reduction_factor", "method"} if self.joint else {JOINT}

    @property
    def used_sources(self) -> list[str]:
        used = {
            x for feed in self.feeds for x in self.sources_of(feed) + self.name_sources_of(feed)
        }
        return [name for name in self.sources if name in used]

    def sources_of(self, feed: str) -> list[str]:
        """The sources that a feed's examples are made from."""
        objective = self.feeds[feed]
        if objective.sources is not None:
            return list(dict.fromkeys(objective.sources))
        return [name for name in self.sources if self._has(name, objective.accepts)]

    def name_sources_of(self, feed: str) -> list[str]:
        """Further sources, which only name the concepts that the feed's own sources mention."""
        if self.feeds[feed].table in ("names", "documents"):
            return []
        own = [self.sources[name] for name in self.sources_of(feed)]
        unnamed = {source.namespace for source in own if source.needs_names}
        unnamed -= {source.namespace for source in own if source.gives_names}
        return [
            name
            for name, source in self.sources.items()
            if source.namespace in unnamed and source.gives_names
        ]

    @model_validator(mode="before")
    @classmethod
    def _with_a_method(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("method") is None:
            return given | {"method": implied_method(given.get("adapters"), given.get(CONSOLIDATE))}
        return given

    @field_validator("adapters", mode="wrap")
    @classmethod
    def _of_the_method(cls, given: object, _: object, info: ValidationInfo) -> dict[str, Objective]:
        kinds = _adapters_by(info.data.get("method", "keblm"))
        return kinds.validate_python(given, context=info.context)

    @field_validator("consolidate", mode="wrap")
    @classmethod
    def _for_the_method(cls, given: object, _: object, info: ValidationInfo) -> Consolidation:
        kind = (
            ContrastiveConsolidation if info.data.get("method") == "contrastive" else Consolidation
        )
        keys = given.model_dump(exclude_unset=True) if isinstance(given, Settings) else given
        return kind.model_validate(keys, context=info.context)

    @field_validator("evaluate", mode="before")
    @classmethod
    def _one_task_is_a_list(cls, paths: object) -> object:
        return [paths] if isinstance(paths, str) else paths

    @model_validator(mode="after")
    def _stages_can_run(self) -> Self:
        if not self.joint and not self.adapters:
            raise ValueError("adapters: this key is required, or else joint")
        if self.joint and (odd := sorted(self.other_keys & self.model_fields_set - {"method"})):
            raise ValueError(
                f"{odd[0]}: a joint recipe has no adapters. To combine the two, make its model "
                "the backbone of a second recipe"
            )
        if self.exclude_task_names and not self.evaluate:
            raise ValueError("exclude_task_names: it needs the tasks, under evaluate")
        for name, source in self.sources.items():
            try:
                _ = source.provides  # Some formats look at their files to know.
            except (InputError, OSError) as error:
                raise InputError(f"sources.{name}.path: {error}") from None
        for feed, objective in self.feeds.items():
            self._check_sources(feed, objective)
        for stage, objective in self.stages.items():
            if not objective.worker_counts(objective.batch_size):
                workers = " to ".join(map(str, dict.fromkeys(objective.worker_range)))
                raise ValueError(
                    f"{key_of(stage)}.workers: {workers} workers cannot share a "
                    f"batch_size of {objective.batch_size} evenly"
                )
        return self

    def _check_sources(self, feed: str, objective: Objective) -> None:
        key = key_of(feed)
        if feed in self.stages:
            key += "." + (type(objective).model_fields["sources"].alias or "sources")
        table = " or ".join(objective.accepts)
        able = ", ".join(name for name, kind in FORMATS.items() if objective.table in kind.tables)
        if not self.sources_of(feed):
            raise ValueError(f"{key}: it needs a source with a {table} table (formats: {able})")
        for name in self.sources_of(feed):
            if name not in self.sources:
                raise ValueError(f"{key}: {name} is none of the sources: {', '.join(self.sources)}")
            source = self.sources[name]
            if not self._has(name, objective.accepts):
                tables = ", ".join(source.provides)
                problem = f"it needs a {table} table, but {name} has only {tables}"
                if table == "descriptions" and "triples" in source.provides:
                    problem += (
                        ". Set per_concept to make descriptions from triples, by KEBLM's method"
                    )
                raise ValueError(f"{key}: {problem}")
            named = {other.namespace for other in self.sources.values() if other.gives_names}
            has_triples = "triples" in objective.reads and "triples" in source.provides
            if has_triples and source.needs_names and source.namespace not in named:
                raise ValueError(
                    f"{key}: {name} takes names for its ids from another source with the "
                    f"namespace {source.namespace}, and the recipe has none"
                )

    def _has(self, source: str, tables: Sequence[str]) -> bool:
        return not set(tables).isdisjoint(self.sources[source].provides)


def key_of(feed: str) -> str:
    """Where a stage, or a further feed of one, stands in the recipe."""
    return feed if feed.partition(".")[0] in (CONSOLIDATE, JOINT) else f"adapters.{feed}"


def load_recipe(
    file: Location, overrides: Sequence[str] = (), context: Context | None = None
) -> Recipe:
    """Read and check a recipe."""
    context = context or Context.of(file)
    recipe = validate(Recipe, override(read_yaml(file), overrides), context)
    # transformers would also find it in the working folder, which the workers do not share.
    name = Path(recipe.backbone).expanduser()
    folders = ((start / name).resolve() for start in (context.base, Path()))
    backbone = next((str(folder) for folder in folders if folder.is_dir()), recipe.backbone)
    return recipe.model_copy(update={"backbone": backbone})
