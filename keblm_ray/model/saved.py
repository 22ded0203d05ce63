"""From a model's name to its parts: a run, a model folder, or a plain Hugging Face encoder."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

from keblm_ray.errors import DamageError, InputError, without_secrets
from keblm_ray.model.backbone import Backbone, Pooling
from keblm_ray.model.manifest import Manifest
from keblm_ray.store import Location, fingerprint

MEND = "Copy the whole folder again, or run the command that made it, which mends it."
OWN_CHANGE = "If you changed it yourself, take the checksums out of the manifest."


@dataclass(frozen=True)
class SavedModel:
    """Where a model's weights are. An ablation leaves some out, and those start afresh."""

    name: str
    manifest: Manifest
    backbone: Backbone
    folder: Location | None = None
    """A plain encoder has none."""
    adapters: tuple[str, ...] = ()
    has_trained_adapters: bool = True
    has_trained_fusion: bool = True

    def __truediv__(self, name: str) -> Location:
        assert self.folder is not None
        return self.folder / name

    @cached_property
    def pooling(self) -> Pooling:
        """For linking: the one that it was trained on."""
        from keblm_ray.model.pooling import stated_pooling  # Only now: it imports the hub's client.

        tuned = self.manifest.finetuned
        if tuned and tuned.settings.get("pooling") in ("first", "mean"):
            return "mean" if tuned.settings["pooling"] == "mean" else "first"
        if tuned or self.adapters or self.manifest.joint:
            return self.manifest.pooling
        return stated_pooling(self.backbone.name, self.backbone.revision) or self.manifest.pooling

    @property
    def fingerprint(self) -> str:
        """Follows the weights that are loaded, whichever folder has them."""
        folders = [f"adapters/{name}" for name in self.adapters if self.has_trained_adapters]
        folders += ["fusion"] if self.adapters and self.has_trained_fusion else []
        weights = [f"{f}/{name}" for f in folders for name in (self / f).files()]
        shapes = [f"adapters/{name}/adapter_config.json" for name in self.adapters]
        verified = self.manifest.checksums  # When the model was opened.
        digests = [verified.get(file) or (self / file).digest() for file in weights + shapes]
        return fingerprint(self.backbone.fingerprint, self.adapters, digests)


def open_model(name: str, key: str = "--model", revision: str | None = None) -> SavedModel:
    """Errors name `key`. `revision` is for a plain encoder on the hub."""
    try:
        return replace(_open(name, revision), name=without_secrets(name))
    except (InputError, OSError) as error:
        raise InputError(f"{key}: {str(error).removeprefix('backbone: ')}") from None


def _open(name: str, revision: str | None = None) -> SavedModel:
    from keblm_ray.model.shipping import open_backbone  # Only now, since it needs torch.

    root, find = Location.of(name), partial(open_backbone, plain=True)
    for folder in (root, root / "model"):
        if manifest := Manifest.find(folder / "manifest.json"):
            if file := manifest.damaged_file(folder):
                raise DamageError(file, f"{MEND} {OWN_CHANGE}")
            if manifest.joint:
                own = manifest.model_copy(update={"revision": None})
                return SavedModel(name, own, find(folder.uri, None), folder)
            where = manifest.backbone if manifest.revision else (folder / "backbone").uri
            backbone = find(where, manifest.revision)
            return SavedModel(name, manifest, backbone, folder, tuple(manifest.adapters))
    if (root / "run.json").exists() or (root / "study.json").exists():
        file = root / "model/manifest.json"
        raise InputError(f"{file} is missing: its command has not finished, or was `ablate`.")
    if (root / "tokenizer").exists() and not (root / "config.json").exists():
        raise DamageError(root / "manifest.json", MEND)
    try:
        return plain_model(name, find(root.uri if root.exists() else name, revision))
    except InputError:
        uploaded = None if root.exists() else _from_the_hub(name)
        if not uploaded:
            raise
    return _open(uploaded)


def _from_the_hub(name: str) -> str | None:
    """The local copy of a model folder that was uploaded, if `name` is one."""
    from huggingface_hub import hf_hub_download, snapshot_download

    from keblm_ray.model.hub import is_local_only

    try:
        hf_hub_download(name, "manifest.json", local_files_only=is_local_only(name))
    except (OSError, ValueError):
        return None
    return snapshot_download(name, local_files_only=is_local_only(name))


def plain_model(name: str, backbone: Backbone) -> SavedModel:
    public, revision = backbone.public_name, backbone.revision
    manifest = Manifest(fingerprint=backbone.fingerprint, backbone=public, revision=revision)
    return SavedModel(name, manifest, backbone)
