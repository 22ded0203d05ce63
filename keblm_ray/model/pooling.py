"""The pooling that an encoder states, in the files of sentence-transformers."""

import json
from pathlib import Path

from transformers.utils import cached_file

from keblm_ray.errors import InputError
from keblm_ray.model.backbone import Pooling
from keblm_ray.store import Location

FILE = "1_Pooling/config.json"
MODES: dict[str, Pooling] = {
    "cls": "first",
    "cls_token": "first",
    "mean": "mean",
    "mean_tokens": "mean",
}


def stated_pooling(name: str, revision: str | None) -> Pooling | None:
    """None if it states none, or one that we lack, such as the maximum."""
    file = cached_file(
        name,
        FILE,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    if not file:
        return None
    try:
        keys = json.loads(Path(file).read_bytes())
        # Earlier releases of the library write a flag for each mode.
        flags = [key for key, is_on in keys.items() if key.startswith("pooling_mode_") and is_on]
        mode = keys.get("pooling_mode") or "+".join(x.removeprefix("pooling_mode_") for x in flags)
    except (ValueError, AttributeError):
        raise InputError(f"backbone: {FILE} of {name} is damaged.") from None
    return MODES.get(str(mode))


def copy_pooling(source: Location, target: Location) -> None:
    if (source / FILE).is_file():
        (target / FILE).write_bytes((source / FILE).read_bytes())
