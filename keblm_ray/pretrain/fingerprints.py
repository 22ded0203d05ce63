"""Each result's folder is named by a fingerprint of what determines it.

    a file's bytes and its format's settings       →  raw rows
    the raw rows of all a source's files           →  tables
    tables and the settings that examples read     →  examples
    examples, backbone and training settings       →  an adapter
    the same, and all adapters or further feeds    →  the last stage

So a change redoes what lies after it, and nothing else. Stored runs depend on these formulas.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from keblm_ray.data.inputs import PlannedInput
from keblm_ray.data.prepared_source import PreparedSource
from keblm_ray.model.backbone import Backbone
from keblm_ray.objectives.base import Objective
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.origin import Origin
from keblm_ray.runs.recipe import Recipe
from keblm_ray.sources.base import Input, Source
from keblm_ray.store import fingerprint, in_threads


def name_tables(
    source: Source, inputs: list[Input], run: RunFolder, origin: Origin
) -> PreparedSource:
    settings = origin.identity(source, source.content_keys())
    plan = partial(
        PlannedInput.of, settings=settings, parsed=run.parsed, may_skip=source.skip_bad_files
    )
    return tables_of(source, in_threads(plan, inputs), run)


def tables_of(source: Source, planned: list[PlannedInput], run: RunFolder) -> PreparedSource:
    parsed = [each.folder.name for each in planned]
    tables = run.tables / fingerprint(parsed, source.namespace, source.skip_bad_files)
    return PreparedSource(source, planned, tables)


@dataclass(frozen=True)
class Fingerprints:
    recipe: Recipe
    objectives: dict[str, Objective]
    """Each feed's, with the defaults of the run."""
    origin: Origin
    tables: dict[str, PreparedSource]
    backbone: Backbone
    excluded: frozenset[str]

    def examples(self, feed: str) -> str:
        objective, first = self.objectives[feed], self.origin.first_adapters.get(feed, {})
        settings = self.origin.identity(objective, objective.example_keys())
        settings |= {key: first[key] for key in objective.loss_keys & first.keys()}
        return self._with_tables(feed, settings)

    def stage(self, feed: str, builds_on: Sequence[str] = ()) -> str:
        """Also of a further feed. A stage `builds_on` those, or on its adapters' fingerprints."""
        recipe, objective = self.recipe, self.objectives[feed]
        own = self.origin.identity(objective, objective.example_keys() | objective.loss_keys)
        return fingerprint(
            feed,
            self.origin.identity(objective, objective.learning_keys()),
            self._with_tables(feed, own),
            [self.backbone.fingerprint, recipe.seed, recipe.reduction_factor],
            list(builds_on),
        )

    def _with_tables(self, feed: str, settings: dict[str, Any]) -> str:
        sources = self.recipe.sources_of(feed), self.recipe.name_sources_of(feed)
        names = (sorted(self.tables[name].folder.name for name in own) for own in sources)
        if (method := self.objectives[feed].method) != "keblm":  # Both may have the same keys.
            settings = settings | {"_method": method}
        if self.excluded and self.objectives[feed].reads_names:
            settings = settings | {"_excluded": sorted(self.excluded)}
        return fingerprint(settings, *names)
