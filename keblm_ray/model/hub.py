"""Finds a model's files, in a folder, on the Hugging Face Hub or in the hub's cache."""

import logging
import re
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

from keblm_ray.errors import InputError

log = logging.getLogger(__name__)

SECONDS_TO_ANSWER = 5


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


def find_file(name: str, file: str) -> Path | None:
    """Returns a file of a folder, or of a model's latest commit, if it can be had."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    try:
        return Path(hf_hub_download(name, file, local_files_only=is_local_only(name)))
    except (OSError, ValueError):
        return None


def download_model_folder(name: str) -> str | None:
    """Returns a local copy of `name`, if that is a model folder of ours on the hub."""
    from huggingface_hub import snapshot_download  # Its import would slow a warm link.

    if not find_file(name, "manifest.json"):
        return None
    return snapshot_download(name, local_files_only=is_local_only(name))


def read_file(name: str, commit: str | None, file: str) -> bytes | None:
    """Returns a file of a model, or None if the model is known to lack it.

    `commit` is None for a folder. If neither the hub nor its cache says, it raises an `InputError`.
    """
    path = Path(name, file) if commit is None else _download(name, commit, file)
    return path.read_bytes() if path and path.is_file() else None


def _download(name: str, commit: str, file: str) -> Path | None:
    if cached := try_to_load_from_cache(name, file, revision=commit):
        return Path(cached) if isinstance(cached, str) else None  # It remembers missing files too.
    folder = local_folder(name, commit)
    try:
        offline = is_local_only(name)
        return Path(hf_hub_download(name, file, revision=commit, local_files_only=offline))
    except OSError as error:
        if _is_absent(error, name, commit):
            _remember_absence(folder, file)
            return None
    if folder and (folder / ".gitattributes").exists():  # Only a whole download brings this one.
        return None
    otherwise = f" If {folder} has all of its files, give that folder instead." if folder else ""
    raise InputError(
        f"{name} may be a sentence encoder whose vectors depend on its {file}. The Hugging Face "
        f"Hub does not say, and nor does its cache. Run this once where the hub answers.{otherwise}"
    )


def _is_absent(error: OSError, name: str, commit: str) -> bool:
    """Trusts a 404 only from a server that has the model. A proxy may answer so to anything."""
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    if not any(response is not None and response.status_code == 404 for response in responses):
        return False
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json", revision=commit))
    except OSError:
        return False
    return True


def _remember_absence(folder: Path | None, file: str) -> None:
    """Marks the file in the hub's cache, which its library does for the hub but not for mirrors."""
    if folder:
        mark = folder.parents[1] / ".no_exist" / folder.name / file
        with suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


@lru_cache(maxsize=1)
def _is_reachable(minute: float) -> bool:
    """Asks the hub, at most once in each minute."""
    try:
        get_session().head(constants.ENDPOINT, timeout=SECONDS_TO_ANSWER)
    except OSError:
        log.warning("The Hugging Face Hub does not answer, so only its cache is used.")
        return False
    return True
