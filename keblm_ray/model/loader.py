"""Goes from a model's name to its modules. Every command loads its models here.

    saved = SavedModel.from_pretrained("runs/demo")   # finds and checks the files
    model = saved.load(nn.Identity(), device)         # builds a `FusedModel`

What transformers finds out about a backbone is cached. From then on, inference on the padding-free
path imports neither transformers nor `adapters`, which is why a warm `link` starts quickly.
"""

import atexit
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Self, cast, get_args

import safetensors.torch
import torch
from torch import nn

from keblm_ray.errors import DamageError, InputError, without_secrets
from keblm_ray.model import hub
from keblm_ray.model.backbone import (
    ARCHITECTURES,
    SUFFIXES,
    Backbone,
    ModelConfig,
    Pooling,
    Shape,
    folder_fingerprint,
)
from keblm_ray.model.finding import ModelFolder
from keblm_ray.model.fused import BACKBONE, FUSION, FusedModel
from keblm_ray.model.manifest import MODULES, Manifest, weight_files
from keblm_ray.model.sentence_files import (
    check_module_list,
    with_published_modules,
    with_stored_modules,
)
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.model.weights import TorchBackbone, by_base_name, read_base_weights
from keblm_ray.store import Location, Record, fingerprint, without_retries
from keblm_ray.store.cache_files import is_whole, write_checksum
from keblm_ray.store.location import cache_folder

HOW_TO_REPAIR = "Copy the whole folder again, or run the command that made it, which mends it."
IF_EDITED = "If you changed it yourself, take the checksums out of the manifest."
IN_A_BACKBONE = re.compile(rf"(\d+_\w+/)?[^/]*({'|'.join(map(re.escape, SUFFIXES))})")
"""A sentence encoder's modules are in folders such as `2_Dense`."""


@dataclass(frozen=True)
class SavedModel:
    """Says where a model's weights are. An ablation leaves some out, and those start afresh."""

    name: str
    manifest: Manifest
    backbone: Backbone
    folder: Location | None = None
    """A plain Hugging Face encoder has none."""
    adapters: tuple[str, ...] = ()
    has_trained_adapters: bool = True
    has_trained_fusion: bool = True
    is_fused: bool = True
    """If false, the model goes through its one adapter, and has no fusion."""

    @classmethod
    def from_pretrained(
        cls, name: str, key: str = "--model", revision: str | None = None, vectors: bool = True
    ) -> "SavedModel":
        """Finds a model, and checks that its files are whole.

        Args:
            name: It names a run, a fine-tuning, a model folder or a plain Hugging Face encoder, by
                a path, a URI or a name on the hub.
            key: An `InputError` begins with this option's name.
            revision: It chooses the branch, tag or commit of a plain encoder on the hub.
            vectors: If false, a plain encoder's sentence modules are neither read nor refused.
        """
        try:
            saved = _find_model(name, revision)
            if vectors and not saved.folder:
                saved = cls.from_backbone(name, with_published_modules(saved.backbone))
            return replace(saved, name=without_secrets(name))
        except (InputError, OSError) as error:
            raise InputError(f"{key}: {str(error).removeprefix('backbone: ')}") from None

    @classmethod
    def from_backbone(cls, name: str, backbone: Backbone) -> Self:
        public, revision = backbone.public_name, backbone.revision
        manifest = Manifest(fingerprint=backbone.fingerprint, backbone=public, revision=revision)
        return cls(name, manifest, backbone)

    def __truediv__(self, name: str) -> Location:
        assert self.folder is not None
        return self.folder / name

    @property
    def model_folder(self) -> ModelFolder | None:
        return ModelFolder(self.folder, self.manifest) if self.folder else None

    @property
    def is_trained(self) -> bool:
        """Returns whether more than the backbone is left of the model."""
        return bool(self.manifest.finetuned or self.adapters or self.manifest.joint)

    @property
    def finder(self) -> Self | None:
        """Returns the part of the model that finds mentions, if it has learnt to."""
        if not (name := self.manifest.finder):
            return None
        return replace(self, adapters=(name,), has_trained_fusion=False, is_fused=False)

    @property
    def finder_head(self) -> Location | None:
        """Returns the file of the head that finds mentions, if its adapter is all that is left."""
        is_finder = self.adapters == (self.manifest.finder,) and self.has_trained_adapters
        return self / f"heads/{self.adapters[0]}.safetensors" if is_finder else None

    @property
    def pooling(self) -> Pooling:
        """Returns the pooling that the model was last trained with."""
        tuned = self.manifest.finetuned
        if tuned and tuned.settings.get("pooling") in get_args(Pooling):
            return cast(Pooling, tuned.settings["pooling"])
        if self.is_trained:
            return self.manifest.pooling
        return self.backbone.stated_pooling or self.manifest.pooling

    @property
    def fingerprint(self) -> str:
        """Returns a name that follows the weights, whichever folder has them."""
        folders = [f"adapters/{name}" for name in self.adapters if self.has_trained_adapters]
        folders += ["fusion"] if self.adapters and self.has_trained_fusion else []
        weights = [f"{folder}/{name}" for folder in folders for name in (self / folder).files()]
        shapes = [f"adapters/{name}/adapter_config.json" for name in self.adapters]
        verified = self.manifest.checksums  # `from_pretrained` has compared them with the files.
        digests = [verified.get(file) or (self / file).digest() for file in weights + shapes]
        return fingerprint(self.backbone.fingerprint, self.adapters, digests)

    def load(self, head: nn.Module, device: torch.device, for_training: bool = False) -> FusedModel:
        """Builds the frozen model, in evaluation mode, with `head` on top of it.

        `for_training` asks for the libraries' own modules, which have the backbone's dropout and
        can save themselves. Parts that start afresh draw from torch's random state.
        """
        if not for_training and (model := self._torch_backbone()):
            route = FUSION if self._has_fusion else next(iter(self.adapters), BACKBONE)
            return FusedModel(model, head, self.backbone, self.adapters, route).to(device).eval()

        from keblm_ray.model.huggingface import load_masked_lm

        adapters = {name: self._adapter(name) for name in self.adapters}
        fusion: Location | Literal["new"] | None = None
        if self._has_fusion:
            fusion = self / "fusion" if self.has_trained_fusion else "new"
        library_model = load_masked_lm(self.backbone)
        return build_model(library_model, head, self.backbone, device, adapters, fusion).eval()

    @property
    def _has_fusion(self) -> bool:
        return self.is_fused and bool(self.adapters)

    def _adapter(self, name: str) -> Location | int:
        folder = self / f"adapters/{name}"
        if self.has_trained_adapters:
            return folder
        stored = json.loads((folder / "adapter_config.json").read_bytes())
        return stored["config"]["reduction_factor"]

    def _torch_backbone(self) -> TorchBackbone | None:
        """Returns None unless all of the model's weights can be read straight from files."""
        backbone, config = self.backbone, self.backbone.config
        is_trained = self.has_trained_adapters and (self.has_trained_fusion or not self.is_fused)
        if not (config and backbone.architecture.layout and is_trained) or backbone.is_copied:
            return None
        folder = hub.local_folder(backbone.name, backbone.revision)
        if not (folder and (folder / config.weights_file).exists()):
            return None
        stored = read_base_weights(folder / config.weights_file)
        weights = {name: stored[name] for name in config.weight_names}
        for file in weight_files(self.adapters, with_fusion=self._has_fusion):
            weights |= by_base_name(safetensors.torch.load((self / file).read_bytes()))
        return TorchBackbone(config, backbone.architecture.layout, weights)


def build_model(
    model: Any,
    head: nn.Module,
    backbone: Backbone,
    device: torch.device,
    adapters: Mapping[str, Location | int],
    fusion: Location | Literal["new"] | None = None,
) -> FusedModel:
    """Adds adapters and a fusion to transformers' `model`, and freezes all but the head.

    Each adapter is given as the folder of a trained one, or as the reduction factor of a new one.
    """
    from adapters import SeqBnConfig
    from adapters.composition import Fuse

    for name, adapter in adapters.items():
        if isinstance(adapter, int):
            model.add_adapter(name, SeqBnConfig(reduction_factor=adapter))
        else:
            with adapter.downloaded() as folder:
                model.load_adapter(str(folder), with_head=False, use_safetensors=True)
    if isinstance(fusion, Location):
        with fusion.downloaded() as folder:
            model.load_adapter_fusion(str(folder), use_safetensors=True)
    elif fusion == "new":
        model.add_adapter_fusion(Fuse(*adapters), "dynamic")
    route = FUSION if fusion else next(iter(adapters), BACKBONE)
    return FusedModel(model.requires_grad_(False), head, backbone, list(adapters), route).to(device)


def find_backbone(name: str, revision: str | None = None, any_encoder: bool = False) -> Backbone:
    """Describes the backbone at a name on the hub, in a folder, or at a folder's URI.

    `any_encoder` also admits the architectures that take no adapters.
    """
    if "://" in name:
        folder = _download_backbone(source := Location.of(name))
        try:
            return find_backbone(folder, None, any_encoder)
        except InputError as error:
            raise InputError(str(error).replace(folder, str(source))) from None
    if cached := _cached_backbone(name, revision):
        return cached

    from keblm_ray.model import huggingface

    backbone = huggingface.inspect_backbone(name, revision, any_encoder)
    if backbone.config:
        with _cache_errors_ignored():
            file = _cache_file(name, backbone.fingerprint)
            _Findings.model_validate(vars(backbone)).write(file)
            write_checksum(file)
    return backbone


def _find_model(name: str, revision: str | None = None) -> SavedModel:
    root = Location.of(name)
    if found := ModelFolder.find(root):
        return _open_model_folder(name, found.folder, found.manifest)
    if (root / "run.json").exists() or (root / "study.json").exists():
        file = root / "model/manifest.json"
        raise InputError(f"{file} is missing: its command has not finished, or was `ablate`.")
    if (root / "tokenizer").exists() and not (root / "config.json").exists():
        raise DamageError(root / "manifest.json", HOW_TO_REPAIR)
    try:
        backbone = find_backbone(root.uri if root.exists() else name, revision, any_encoder=True)
    except InputError:
        check_module_list(root.path if root.is_local and root.exists() else name)
        if root.exists() or not (downloaded := hub.download_model_folder(name)):
            raise
        return _find_model(downloaded)
    return SavedModel.from_backbone(name, backbone)


def _open_model_folder(name: str, folder: Location, manifest: Manifest) -> SavedModel:
    if file := manifest.damaged_file(folder):
        raise DamageError(file, f"{HOW_TO_REPAIR} {IF_EDITED}")
    if manifest.joint:  # The folder is itself a backbone.
        manifest, source = manifest.model_copy(update={"revision": None}), folder.uri
    else:
        source = manifest.backbone if manifest.revision else (folder / "backbone").uri
    backbone = find_backbone(source, manifest.revision, any_encoder=True)
    backbone = with_stored_modules(backbone, folder / MODULES)
    return SavedModel(name, manifest, backbone, folder, manifest.fused)


def _download_backbone(source: Location) -> str:
    """Returns a local copy that lasts as long as the process. The libraries read no URIs."""
    scratch = TemporaryDirectory(prefix="keblm-")
    atexit.register(scratch.cleanup)
    folder = Location.of(scratch.name) / source.name
    try:
        names = [name for name in source.files() if IN_A_BACKBONE.fullmatch(name)]
        if "config.json" not in names:
            raise InputError(f"backbone: {source} is not a model folder: it has no config.json.")
        for name in names:
            (folder / name).write_bytes((source / name).read_bytes())
    except OSError as error:
        raise InputError(f"backbone: {source} cannot be read: {error}") from None
    return folder.path


class _Findings(Record):
    """Holds the fields of a `Backbone` that only transformers can fill."""

    shape: Shape
    has_head: bool
    tokenizer: Tokenizer
    config: ModelConfig


def _cached_backbone(name: str, revision: str | None) -> Backbone | None:
    if not (folder := hub.local_folder(name, revision)):
        return None
    commit = None if Path(name).is_dir() else folder.name
    identity, found = commit or folder_fingerprint(folder), None
    with _cache_errors_ignored():
        file = _cache_file(name, identity)
        found = _Findings.find_whole(file) if is_whole(file) else None
    if not found or not (folder / found.config.weights_file).exists():
        return None
    model_type = found.config.model_type
    fields = {key: value for key, value in found if key != "format"}
    return Backbone(name, commit, identity, model_type, ARCHITECTURES[model_type], **fields)


def _cache_file(name: str, identity: str) -> Location:
    # Where a config.json has no `model_type`, transformers reads it off the name.
    libraries = [version(library) for library in ("keblm-ray", "transformers", "tokenizers")]
    return cache_folder() / f"backbones/{fingerprint(identity, Path(name).name, libraries)}.json"


@contextmanager
def _cache_errors_ignored() -> Iterator[None]:
    # Python raises `RuntimeError` for a user who has no home folder.
    with suppress(OSError, InputError, RuntimeError), without_retries():
        yield
