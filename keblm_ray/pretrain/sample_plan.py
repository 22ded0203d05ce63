"""Plans a run on a sample of its large sources, so that `keblm check` need not prepare them."""

from dataclasses import dataclass, fields, replace

from keblm_ray.data.sampling import sampled, stored_bytes
from keblm_ray.pretrain.plan import DataVersion, Plan
from keblm_ray.runs.examples import ExampleStore
from keblm_ray.runs.stage import Stage, StageDataset

MOST_BYTES_TO_PREPARE = 200e6
"""Sources of this size take a few minutes to prepare."""
COUNTLESS = 10**12


@dataclass
class SamplePlan(Plan):
    """Keeps all that comes from a sample in the check's scratch folder, under names of its own."""

    samples: tuple[str, ...] = ()
    """Only a sample of each of these sources is read."""

    @classmethod
    def of(cls, plan: Plan) -> "SamplePlan | None":
        """Samples the largest unread sources until the rest are small. Returns None if they are.

        It also does if a stage has already trained on such a source, whose tables are then gone.
        """
        unread = {name: tables for name, tables in plan.tables.items() if not tables.is_done}
        sizes, samples = {name: stored_bytes(tables) for name, tables in unread.items()}, {}
        while sum(sizes.values()) > MOST_BYTES_TO_PREPARE:
            name = max(sizes, key=sizes.__getitem__)
            samples[name] = sampled(unread[name], sizes.pop(name), plan.run.checks)
        if not samples or plan.earlier_stages:
            return None
        given = {field.name: getattr(plan, field.name) for field in fields(Plan) if field.init}
        given["data_versions"] = [DataVersion({}, plan.tables | samples)]
        sample = cls(**given, samples=tuple(sorted(samples)))
        pairs = zip(plan.stages, sample.stages, strict=True)
        return None if any(real.has_begun > own.has_begun for real, own in pairs) else sample

    def has_real_steps(self, stage: Stage) -> bool:
        """Tells whether the stage would be as long on all of the data, however much that is."""

        def on_countless(stage: Stage) -> int:
            examples = COUNTLESS if self._is_sampled(stage.name) else stage.store.counts().train
            return stage.objective.total_steps(examples, list(map(on_countless, stage.adapters)))

        if stage.start and not stage.objective.steps:  # The share of new rows then shortens it.
            return not any(self._is_sampled(each.name) for each in (stage, *stage.adapters))
        return on_countless(stage) == self.steps(stage)

    def _is_sampled(self, dataset: str) -> bool:
        sources = self.recipe.sources_of(dataset) + self.recipe.name_sources_of(dataset)
        return any(name in self.samples for name in sources)

    def _dataset(self, name: str, data: DataVersion) -> StageDataset:
        dataset = super()._dataset(name, data)
        if not self._is_sampled(name):
            return dataset
        folder = self.run.checks / "examples" / dataset.store.folder.name
        return replace(dataset, store=ExampleStore(folder))
