"""What transformers has found out about a backbone, kept so that a later command need not ask."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

from keblm_ray.errors import InputError
from keblm_ray.model.architectures import ARCHITECTURES
from keblm_ray.model.backbone import Backbone, Shape, folder_fingerprint
from keblm_ray.model.blueprint import Blueprint
from keblm_ray.model.hub import folder_of
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.store import Location, Record, fingerprint, without_retries
from keblm_ray.store.cache import cache_folder


class _Findings(Record):
    shape: Shape
    has_head: bool
    tokenizer: Tokenizer
    blueprint: Blueprint


def find_plain_backbone(name: str, revision: str | None) -> Backbone:
    """As `find_backbone` does. One that has a blueprint is checked by the library only once."""
    if known := _remembered(name, revision):
        return known
    from keblm_ray.model.loading import find_backbone

    backbone = find_backbone(name, revision, plain=True)
    if own := backbone.blueprint:
        found = _Findings(
            shape=backbone.shape,
            has_head=backbone.has_head,
            tokenizer=backbone.tokenizer,
            blueprint=own,
        )
        with _if_there_is_a_cache():
            found.write(_file(backbone.fingerprint))
    return backbone


def _remembered(name: str, revision: str | None) -> Backbone | None:
    if not (folder := folder_of(name, revision)):
        return None
    commit = None if Path(name).is_dir() else folder.name
    own_fingerprint = commit or folder_fingerprint(folder)
    found = None
    with _if_there_is_a_cache():
        found = _Findings.find_whole(_file(own_fingerprint))
    if not found or not (folder / found.blueprint.file).exists():
        return None
    return Backbone(
        name=name,
        revision=commit,
        fingerprint=own_fingerprint,
        model_type=found.blueprint.model_type,
        architecture=ARCHITECTURES[found.blueprint.model_type],
        shape=found.shape,
        has_head=found.has_head,
        tokenizer=found.tokenizer,
        blueprint=found.blueprint,
    )


@contextmanager
def _if_there_is_a_cache() -> Iterator[None]:
    """Python raises `RuntimeError` for a user who has no home folder."""
    with suppress(OSError, InputError, RuntimeError), without_retries():
        yield


def _file(backbone: str) -> Location:
    libraries = [version(name) for name in ("keblm-ray", "transformers", "tokenizers")]
    return cache_folder() / "backbones" / f"{fingerprint(backbone, libraries)}.json"
