"""Finds the earlier model that `start_from` names, and decides which stages go on from it.

The earlier folder is only read. A run copies the weights that it needs, and its workers load that
copy, so the earlier folder may be on another machine, and may later be moved or trained further.
"""

import json
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from keblm_ray.errors import DamageError, InputError, blaming
from keblm_ray.model.backbone import Backbone
from keblm_ray.model.manifest import MANIFEST, Manifest, StartEntry
from keblm_ray.objectives.base import Holdout, Objective
from keblm_ray.objectives.presets import objective_class
from keblm_ray.runs import migrate
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.metadata import EarlierModel, RunMetadata
from keblm_ray.runs.recipe import CONSOLIDATE, Recipe, key_of
from keblm_ray.runs.stage import StageStart
from keblm_ray.runs.status import Status
from keblm_ray.store import Location, fingerprint, without_retries
from keblm_ray.store.record import checksums_of, damaged_files, has_checksum

TRAINED = ("adapters/", "fusion/", "heads/")
"""Pretraining's weights are in these folders of a model."""


@dataclass(frozen=True)
class Start:
    """Joins an earlier model to the run that starts from it."""

    model: EarlierModel
    run: RunFolder
    origin: Location | None
    """The model is in this folder, unless the run's copy is all that is left of it."""
    note: str = ""
    """Tells the user if the earlier folder is no longer what the run began with."""

    @cached_property
    def copy(self) -> Location:
        return self.run.starts / fingerprint(self.model.checksums)

    def revision_of(self, backbone: str) -> str | None:
        """Returns the commit that the model has of this backbone, since the hub's may be newer."""
        return self.model.manifest.revision if self.model.manifest.backbone == backbone else None

    def stages(self, recipe: Recipe) -> list[str]:
        """Lists the stages that go on: adapters of the same name, and a fusion of the same ones."""
        manifest = self.model.manifest
        shared = [name for name in recipe.adapters if name in manifest.adapters]
        fused = sorted(name for name, a in recipe.adapters.items() if not a.finds_mentions)
        if not fused or tuple(fused) != manifest.fused or recipe.method != self._method:
            return shared
        if self._settings(CONSOLIDATE).get("fusion") == "mean":
            return shared
        return [*shared, CONSOLIDATE] if recipe.consolidate.learns_fusion else shared

    def of_stage(self, name: str) -> StageStart:
        weights = "fusion" if name == CONSOLIDATE else f"adapters/{name}"
        head, checksums = f"heads/{name}.safetensors", self.model.checksums
        files = [file for file in sorted(checksums) if file.startswith((f"{weights}/", head))]
        return StageStart(
            weights=self.copy / weights,
            head=self.copy / head if head in checksums else None,
            fingerprint=fingerprint([checksums[f] for f in files if f.endswith(".safetensors")]),
        )

    def table_rows(self, stage: str) -> dict[str, int]:
        return self.model.manifest.table_rows.get(stage, {})

    def entries(self, recipe: Recipe) -> list[StartEntry]:
        """Describes the model for a later one's manifest, and then those that it started from."""
        manifest = self.model.manifest
        entry = StartEntry(
            name=self.model.name,
            fingerprint=manifest.fingerprint,
            stages=self.stages(recipe),
            sources=manifest.sources,
        )
        return [entry, *manifest.started_from]

    def describe(self, recipe: Recipe) -> str:
        """Says which stages go on from the model, and which do not."""
        stages, name = self.stages(recipe), self.model.name
        sentences = [f"These stages start from the weights of {name}: {', '.join(stages)}."]
        if new := [adapter for adapter in recipe.adapters if adapter not in stages]:
            sentences.append(f"These adapters are new: {', '.join(new)}.")
        if unused := [other for other in self.model.manifest.adapters if other not in stages]:
            sentences.append(f"These of {name} are left out: {', '.join(unused)}.")
        return " ".join(sentences)

    def copy_weights(self) -> None:
        """Makes the run's copy whole."""
        checksums = self.model.checksums
        for name in damaged_files(self.copy, checksums):
            if not self.origin:
                raise DamageError(self.copy / name, "Put it back, or the model of start_from.")
            with suppress(FileNotFoundError):
                (self.copy / name).write_bytes((self.origin / name).read_bytes())
            if not has_checksum(self.copy / name, checksums[name]):
                raise InputError(f"start_from: {self.origin} has just changed. Try again.")

    def check(self, recipe: Recipe, backbone: Backbone) -> None:
        """Refuses a recipe that the weights do not fit. Its defaults must be filled in."""
        name, manifest = self.model.name, self.model.manifest
        self._check_backbone(backbone)
        if not (stages := self.stages(recipe)):
            raise InputError(
                f"start_from: the recipe shares no adapter's name with {name}, whose adapters are "
                f"{', '.join(manifest.adapters)}."
            )
        self._require("reduction_factor", recipe.reduction_factor, self.model.reduction_factor)
        for stage in stages:
            if stage != CONSOLIDATE:
                self._check_adapter(stage, recipe)
            self._check_held_out(stage, recipe)

    @property
    def _method(self) -> Any:
        return migrate.method_of_model(self.model.manifest.recipe)

    def _settings(self, stage: str) -> dict[str, Any]:
        recipe: dict[str, Any] = self.model.manifest.recipe
        return recipe[CONSOLIDATE] if stage == CONSOLIDATE else recipe["adapters"][stage]

    def _require(self, key: str, value: object, earlier: object, reason: str = "") -> None:
        if value != earlier:
            raise InputError(
                f"{key}: it is {value}, and start_from's {self.model.name} has {earlier}. "
                f"{reason}Set it to {earlier}."
            )

    def _check_adapter(self, name: str, recipe: Recipe) -> None:
        adapter, earlier, key = recipe.adapters[name], self._settings(name), key_of(name)
        if (objective := dict(adapter)["objective"]) != earlier["objective"]:
            raise InputError(
                f"{key}.objective: it is {objective}, and in start_from's {self.model.name} the "
                f"adapter of this name learnt {earlier['objective']}. Give it another name."
            )
        if objective_class(objective, self._method) is not type(adapter):
            self._require("method", recipe.method, self._method)
        if earlier.get("pooling"):
            self._require(f"{key}.pooling", adapter.vector_pooling, earlier["pooling"])

    def _check_held_out(self, stage: str, recipe: Recipe) -> None:
        """A hash of each id decides what is held out, so no setting may let it choose others."""
        objective: Objective = recipe.stages[stage]
        now, earlier = objective.held_out, Holdout(**self._settings(stage)["held_out"])
        key = f"{key_of(stage)}.held_out"
        reason = "The stage would be scored on examples that it has trained on. "
        self._require(f"{key}.seed", now.seed, earlier.seed, reason)
        if now.share > earlier.share:
            self._require(f"{key}.share", now.share, earlier.share, reason)
        if now.limit > earlier.limit:
            self._require(f"{key}.limit", now.limit, earlier.limit, reason)
        sources: Any = self.model.manifest.recipe["sources"]
        for name in recipe.sources_of(stage) if objective.table != "documents" else ():
            if name in self.model.manifest.adapters[stage].sources:
                namespaces = recipe.sources[name].namespace, sources[name]["namespace"]
                self._require(f"sources.{name}.namespace", *namespaces, reason)

    def _check_backbone(self, backbone: Backbone) -> None:
        manifest, name = self.model.manifest, self.model.name
        is_same_commit = backbone.revision and backbone.revision == manifest.revision
        if is_same_commit or backbone.fingerprint == self.model.backbone:
            return
        # A model's copy of a folder has other bytes than that folder, so weights are compared.
        is_folder = not (backbone.revision and manifest.revision)
        if is_folder and self.origin and _has_backbone(self.origin, manifest, backbone):
            self.model.backbone = backbone.fingerprint
            return
        if manifest.revision:
            wanted = f"backbone to {manifest.backbone}, and revision to {manifest.revision}"
        else:
            wanted = f"backbone to the folder {manifest.backbone}, or to the model's copy of it"
        raise InputError(
            f"backbone: {backbone.public_name} is not the backbone of start_from's {name}, and "
            f"adapters fit only their own. Set {wanted}."
        )


def find_start(recipe: Recipe, run: RunFolder, metadata: RunMetadata) -> Start | None:
    """Returns the model of `start_from` as it is now, or else as the run has copied it."""
    if not recipe.start_from:
        return None
    require_other_folder(recipe.start_from, run)
    with blaming("start_from"):
        return _find_start(Location.of(recipe.start_from), recipe, run, metadata)


def require_other_folder(start_from: str | None, run: RunFolder, base: Path = Path()) -> None:
    """Refuses an `--out` that would write into the run of `start_from`."""
    if not start_from:
        return
    with blaming("start_from"):
        earlier = Location.of(start_from, base)
        is_beside = earlier.name == "model" and _is_within(run.root, earlier.parent)
        if is_beside and RunFolder(earlier.parent).is_run:
            earlier = earlier.parent
        if _is_within(run.root, earlier):
            raise InputError(f"{earlier} is never changed, so give an --out that lies outside it.")


def _is_within(inner: Location, outer: Location) -> bool:
    return f"{inner}/".startswith(f"{outer}/")


def _find_start(given: Location, recipe: Recipe, run: RunFolder, metadata: RunMetadata) -> Start:
    root = given.parent if given.name == "model" else given
    kept = metadata.starts.get(str(root))
    try:
        with without_retries() if kept else nullcontext():
            folder = _model_folder(given)
            model = _read_model(folder, root.name)
    except (InputError, OSError) as error:
        # The folder around both runs may have been moved too.
        namesakes = (other for other in metadata.starts.values() if other.name == root.name)
        if not (kept := kept or next(namesakes, None)):
            raise
        note = f"start_from: {error} The run goes on from its own copy of {kept.name}'s weights."
        return Start(kept, run, None, note)

    note = ""
    if kept and kept.checksums == model.checksums:
        model = kept
    elif kept and _is_under_way(run) and not recipe.take_new_files:
        note = (
            f"start_from: {root} has other weights than this run began with, and the run goes on "
            "from its copy of those. To take the new ones, run it again once it has finished, or "
            "now with take_new_files=true."
        )
        return Start(kept, run, None, note)
    elif kept:
        note = f"start_from: {root} has new weights, so the stages that start from them train."
    metadata.starts[str(root)] = model
    return Start(model, run, folder, note)


def _is_under_way(run: RunFolder) -> bool:
    status = Status.find_whole(run.root / "status.json")
    if not status or status.outcome == "finished":
        return False
    return any(stage.step for stage in status.stages.values())


def _model_folder(given: Location) -> Location:
    for folder in (given / "model", given):
        if (folder / MANIFEST).exists():
            return folder
    if RunFolder(given).is_run:
        raise InputError(f"{given} has no model yet. `keblm run` has to finish it first.")
    if not given.exists():
        raise InputError(f"{given} does not exist.")
    raise InputError(f"{given} is neither a run's folder nor a run's model.")


def _read_model(folder: Location, name: str) -> EarlierModel:
    manifest = Manifest.read(folder / MANIFEST)
    if manifest.finetuned:
        raise InputError(f"{folder} is fine-tuned. Give the run that made its adapters.")
    if manifest.joint:
        raise InputError(f"{folder} is a joint model, and has no adapters. Make it the backbone.")
    if file := manifest.damaged_file(folder):
        raise DamageError(file, "Copy the model again, or run its recipe, which mends it.")
    files = [file for file in manifest.checksums or folder.files() if file.startswith(TRAINED)]
    config = folder / f"adapters/{next(iter(manifest.adapters))}/adapter_config.json"
    rows = migrate.table_rows_of_model(folder, manifest) | manifest.table_rows
    return EarlierModel(
        name=name,
        manifest=manifest.model_copy(update={"checksums": {}, "table_rows": rows}),
        checksums=checksums_of(folder, files),
        reduction_factor=json.loads(config.read_bytes())["config"]["reduction_factor"],
    )


def _has_backbone(folder: Location, manifest: Manifest, backbone: Backbone) -> bool:
    """Tells whether the model in this folder has the same weights and tokens as the backbone."""
    from keblm_ray.model.huggingface import load_masked_lm, load_tokenizer
    from keblm_ray.model.loader import find_backbone

    name = manifest.backbone if manifest.revision else (folder / "backbone").uri
    both = backbone, find_backbone(name, manifest.revision)
    tokens, earlier_tokens = (load_tokenizer(b.name, b.revision).get_vocab() for b in both)
    if backbone.shape != both[1].shape or tokens != earlier_tokens:
        return False
    ours, theirs = (load_masked_lm(b).base_model.state_dict() for b in both)
    return ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key]) for key in ours)
