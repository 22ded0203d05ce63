"""Finds a model's files, in a folder, on the Hugging Face Hub or in the hub's cache."""

import json
import logging
import re
import time
from functools import lru_cache
from pathlib import Path

from huggingface_hub import constants, get_session, hf_hub_download, try_to_load_from_cache

from keblm_ray.errors import InputError
from keblm_ray.model.backbone import Pooling
from keblm_ray.store import Location

log = logging.getLogger(__name__)

SECONDS_TO_ANSWER = 5
POOLING_FILE = "1_Pooling/config.json"
"""sentence-transformers stores an encoder's pooling here."""
POOLING_MODES: dict[str, Pooling] = {
    "cls": "first",
    "cls_token": "first",
    "mean": "mean",
    "mean_tokens": "mean",
}


def is_local_only(name: str) -> bool:
    """Returns whether to load `name` without asking the hub.

    On a node without internet, the hub's library would retry each file for over 20 seconds.
    """
    minute = time.monotonic() // 60
    return Path(name).is_dir() or constants.HF_HUB_OFFLINE or not _is_reachable(minute)


def local_folder(name: str, revision: str | None) -> Path | None:
    """Returns a model's folder, or that of its commit in the hub's cache, if there is one."""
    if Path(name).is_dir():
        return Path(name)
    is_commit = re.fullmatch(r"[0-9a-f]{40}", revision or "")
    local_only = bool(is_commit) or is_local_only(name)
    try:
        file = hf_hub_download(name, "config.json", revision=revision, local_files_only=local_only)
    except (OSError, ValueError):
        return None
    return Path(file).parent


def download_model_folder(name: str) -> str | None:
    """Returns a local copy of `name`, if that is a model folder of ours on the hub."""
    from huggingface_hub import snapshot_download  # Its import would slow a warm link.

    try:
        hf_hub_download(name, "manifest.json", local_files_only=is_local_only(name))
    except (OSError, ValueError):
        return None
    return snapshot_download(name, local_files_only=is_local_only(name))


def stated_pooling(name: str, revision: str | None) -> Pooling | None:
    """Returns the pooling that an encoder was published with, if we support it.

    `revision` is None for a folder.
    """
    file = Path(name, POOLING_FILE) if revision is None else _download_pooling(name, revision)
    if not (file and file.is_file()):
        return None
    try:
        keys = json.loads(file.read_bytes())
        # Before version 6, sentence-transformers writes a flag for each mode.
        flags = [key for key, is_on in keys.items() if key.startswith("pooling_mode_") and is_on]
        flagged = "+".join(flag.removeprefix("pooling_mode_") for flag in flags)
        return POOLING_MODES.get(str(keys.get("pooling_mode") or flagged))
    except (ValueError, AttributeError):
        raise InputError(f"{POOLING_FILE} of {name} is damaged.") from None


def copy_pooling(source: Location, target: Location) -> None:
    if (source / POOLING_FILE).is_file():
        (target / POOLING_FILE).write_bytes((source / POOLING_FILE).read_bytes())


def _download_pooling(name: str, revision: str) -> Path | None:
    # The cache also remembers that a commit has no such file, so the hub is asked only once.
    try:
        file = try_to_load_from_cache(name, POOLING_FILE, revision=revision)
        file = file or hf_hub_download(
            name, POOLING_FILE, revision=revision, local_files_only=is_local_only(name)
        )
    except OSError as error:
        responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
        if not any(response is not None and response.status_code == 404 for response in responses):
            log.warning(f"The hub does not say if {name} states a pooling, so it is taken not to.")
        return None
    return Path(file) if isinstance(file, str) else None


@lru_cache(maxsize=1)
def _is_reachable(minute: float) -> bool:
    """Asks the hub, at most once in each minute."""
    try:
        get_session().head(constants.ENDPOINT, timeout=SECONDS_TO_ANSWER)
    except OSError:
        log.warning("The Hugging Face Hub does not answer, so only its cache is used.")
        return False
    return True
