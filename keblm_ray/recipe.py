"""The typed recipe. All that can be checked without opening a file is checked here."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self, Union

from pydantic import AfterValidator, Field, PositiveFloat, model_validator
from torch import nn

from keblm_ray.objectives import adapter_objectives
from keblm_ray.objectives.base import Objective
from keblm_ray.objectives.consolidation import Consolidation
from keblm_ray.objectives.training import Count
from keblm_ray.parsing import override, read_yaml, validate
from keblm_ray.settings import Settings
from keblm_ray.sources import FORMATS, AnySource
from keblm_ray.storage import Location

CONSOLIDATE = "consolidate"
OBJECTIVES = adapter_objectives()

if TYPE_CHECKING:
    AnyObjective = Objective
else:
    AnyObjective = Annotated[Union[*OBJECTIVES.values()], Field(discriminator="objective")]


def _plain_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise ValueError("a name has up to 64 letters, digits, _ and -, since it names a folder")
    return name


def _free_name(name: str) -> str:
    # `adapters` keeps adapters in a ModuleDict, whose keys cannot also be its attributes.
    if name.lower() in (CONSOLIDATE, "joint") or hasattr(nn.ModuleDict(), name):
        raise ValueError("this name is reserved; choose another")
    return name


Name = Annotated[str, AfterValidator(_plain_name)]
AdapterName = Annotated[Name, AfterValidator(_free_name)]


class Recipe(Settings):
    backbone: Annotated[str, Field(min_length=1)]
    """A name on the Hugging Face Hub, or a folder."""
    revision: str | None = None
    """The hub's branch, tag or commit. A run's own `recipe.yaml` has the commit that it used."""
    sources: Annotated[dict[Name, AnySource], Field(min_length=1)]
    adapters: Annotated[dict[AdapterName, AnyObjective], Field(min_length=1)]
    consolidate: Consolidation = Consolidation()

    reduction_factor: Count = 4
    """The backbone's width over an adapter's."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    cpus_per_worker: Annotated[PositiveFloat, Field(ge=0.01)] = 0.25
    """What a worker reserves where there are no GPUs. Below 1, workers share a core."""

    @property
    def stages(self) -> dict[str, Objective]:
        return {**self.adapters, CONSOLIDATE: self.consolidate}

    def sources_of(self, stage: str) -> list[str]:
        """The sources that a stage learns from."""
        objective = self.stages[stage]
        if objective.sources is not None:
            return list(dict.fromkeys(objective.sources))
        return [name for name, source in self.sources.items() if objective.table in source.tables]

    def namers_of(self, stage: str) -> list[str]:
        """Further sources, which only name the concepts that the stage's triples point to."""
        if self.stages[stage].table != "triples":
            return []
        own = [self.sources[name] for name in self.sources_of(stage)]
        formats = {source.names_from for source in own} - {source.format for source in own}
        return [name for name, source in self.sources.items() if source.format in formats]

    @model_validator(mode="after")
    def _stages_can_run(self) -> Self:
        for stage, objective in self.stages.items():
            self._check_sources(stage, objective.table)
            if objective.batch_size % (objective.workers or 1):
                raise ValueError(
                    f"{key_of(stage)}.workers: {objective.workers} workers cannot share a "
                    f"batch_size of {objective.batch_size} evenly"
                )
        return self

    def _check_sources(self, stage: str, table: str) -> None:
        key = f"{key_of(stage)}.sources"
        able = ", ".join(name for name, format in FORMATS.items() if table in format.tables)
        if not self.sources_of(stage):
            raise ValueError(f"{key}: it needs a source with a {table} table (formats: {able})")
        for name in self.sources_of(stage):
            if name not in self.sources:
                raise ValueError(f"{key}: {name} is none of the sources: {', '.join(self.sources)}")
            source = self.sources[name]
            if table not in source.tables:
                raise ValueError(
                    f"{key}: it needs a {table} table, but {name} is in the {source.format} "
                    f"format, which has none (formats that do: {able})"
                )
            formats = {None, *(other.format for other in self.sources.values())}
            if table == "triples" and source.names_from not in formats:
                raise ValueError(
                    f"{key}: {name} takes names for its ids from a source in the "
                    f"{source.names_from} format, and the recipe has none"
                )


def key_of(stage: str) -> str:
    """Where a stage stands in the recipe."""
    return stage if stage == CONSOLIDATE else f"adapters.{stage}"


def load_recipe(file: Location, overrides: Sequence[str] = (), base: Path | None = None) -> Recipe:
    """Read and check a recipe. Its relative paths start at `base`, by default its own folder."""
    recipe = validate(Recipe, override(read_yaml(file), overrides))
    base = base or (Path(file.path).parent if file.is_local else Path())
    sources = {
        name: source.model_copy(update={"path": source.path_from(base)})
        for name, source in recipe.sources.items()
    }
    # transformers would also find it in the working folder, which the workers do not share.
    folders = ((start / Path(recipe.backbone).expanduser()).resolve() for start in (base, Path()))
    backbone = next((str(folder) for folder in folders if folder.is_dir()), recipe.backbone)
    return recipe.model_copy(update={"sources": sources, "backbone": backbone})
