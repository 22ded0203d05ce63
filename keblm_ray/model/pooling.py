"""The pooling that an encoder states, in the files of sentence-transformers."""

import json
import logging
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from keblm_ray.errors import InputError
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.hub import is_local_only
from keblm_ray.store import Location

log = logging.getLogger(__name__)

FILE = "1_Pooling/config.json"
MODES: dict[str, Pooling] = {
    "cls": "first",
    "cls_token": "first",
    "mean": "mean",
    "mean_tokens": "mean",
}


def stated_pooling(name: str, revision: str | None) -> Pooling | None:
    """None if it states none, or one that we lack. A folder has no revision."""
    file = Path(name, FILE) if revision is None else _from_the_hub(name, revision)
    if not (file and file.is_file()):
        return None
    try:
        keys = json.loads(file.read_bytes())
        # Earlier releases of the library write a flag for each mode.
        flags = [key for key, is_on in keys.items() if key.startswith("pooling_mode_") and is_on]
        mode = keys.get("pooling_mode") or "+".join(x.removeprefix("pooling_mode_") for x in flags)
    except (ValueError, AttributeError):
        raise InputError(f"{FILE} of {name} is damaged.") from None
    return MODES.get(str(mode))


def copy_pooling(source: Location, target: Location) -> None:
    if (source / FILE).is_file():
        (target / FILE).write_bytes((source / FILE).read_bytes())


def _from_the_hub(name: str, revision: str) -> Path | None:
    """The cache also remembers that a commit has no such file, so the hub is asked only once."""
    try:
        file = try_to_load_from_cache(name, FILE, revision=revision)
        file = file or hf_hub_download(
            name, FILE, revision=revision, local_files_only=is_local_only(name)
        )
    except OSError as error:
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        if not any(each is not None and each.status_code == 404 for each in responses):
            log.warning(f"The hub does not say if {name} states a pooling, so it is taken not to.")
        return None
    return Path(file) if isinstance(file, str) else None
