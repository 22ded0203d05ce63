"""From a model's name to its parts: a run, a model folder, or a plain Hugging Face encoder."""

from dataclasses import dataclass, replace

from keblm_ray.errors import InputError
from keblm_ray.model.backbone import Backbone
from keblm_ray.model.manifest import Manifest
from keblm_ray.settings import fingerprint
from keblm_ray.storage import Location


@dataclass(frozen=True)
class Bundle:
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

    @property
    def fingerprint(self) -> str:
        """Follows the weights that are loaded, whichever folder has them."""
        folders = [f"adapters/{name}" for name in self.adapters if self.has_trained_adapters]
        folders += ["fusion"] if self.adapters and self.has_trained_fusion else []
        weights = [self / f"{f}/{name}" for f in folders for name in (self / f).files()]
        shapes = [(self / f"adapters/{name}/adapter_config.json") for name in self.adapters]
        digests = [file.digest() for file in weights + shapes]
        return fingerprint(self.backbone.fingerprint, self.adapters, digests)


def open_bundle(name: str, key: str = "--model") -> Bundle:
    """Errors name `key`."""
    try:
        return _open(name)
    except (InputError, OSError) as error:
        raise InputError(f"{key}: {str(error).removeprefix('backbone: ')}") from None


def _open(name: str) -> Bundle:
    root = Location.of(name)
    for folder in (root, root / "model"):
        if manifest := Manifest.find(folder / "manifest.json"):
            if manifest.joint:
                own = manifest.model_copy(update={"revision": None})
                return Bundle(name, own, _find(str(folder), None), folder)
            parts = [f"adapters/{each}" for each in manifest.adapters]
            for part in parts + ["fusion"] * bool(parts):
                if not any(file.endswith(".safetensors") for file in (folder / part).files()):
                    raise InputError(f"{folder / part} has no weights. Copy the whole folder.")
            where = manifest.backbone if manifest.revision else str(folder / "backbone")
            backbone = _find(where, manifest.revision)
            return Bundle(name, manifest, backbone, folder, tuple(manifest.adapters))
    if (root / "run.json").exists() or (root / "study.json").exists():
        raise InputError(f"{root} has no model: its command has not finished, or was `ablate`.")
    try:
        return plain_bundle(name, _find(str(root) if root.exists() else name, None))
    except InputError:
        if root.exists() or not (uploaded := _from_the_hub(name)):
            raise
    return replace(_open(uploaded), name=name)


def _from_the_hub(name: str) -> str | None:
    """The local copy of a model folder that was uploaded, if `name` is one."""
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        hf_hub_download(name, "manifest.json")
    except (OSError, ValueError):
        return None
    return snapshot_download(name)


def plain_bundle(name: str, backbone: Backbone) -> Bundle:
    manifest = Manifest(
        fingerprint=backbone.fingerprint,
        backbone=backbone.public_name,
        revision=backbone.revision,
    )
    return Bundle(name, manifest, backbone)


def _find(name: str, revision: str | None) -> Backbone:
    from keblm_ray.model.loading import find_backbone
    from keblm_ray.model.shipping import fetch_backbone

    if "://" in name:
        return fetch_backbone(name, plain=True)
    return find_backbone(name, revision, plain=True)
