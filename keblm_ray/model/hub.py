"""Whether to ask the Hugging Face Hub for a model, or only its cache."""

import logging
import re
import time
from functools import lru_cache
from pathlib import Path

from huggingface_hub import constants, get_session, hf_hub_download

log = logging.getLogger(__name__)

SECONDS_TO_ANSWER = 5


def is_local_only(name: str) -> bool:
    """On a node without internet, the hub's library would retry each file for over 20 seconds."""
    return Path(name).is_dir() or constants.HF_HUB_OFFLINE or not _answers(time.monotonic() // 60)


def folder_of(name: str, revision: str | None) -> Path | None:
    """A model's folder, or its commit's in the hub's cache. None if it is not to be found."""
    if Path(name).is_dir():
        return Path(name)
    is_commit = re.fullmatch(r"[0-9a-f]{40}", revision or "")
    local_only = bool(is_commit) or is_local_only(name)
    try:
        file = hf_hub_download(name, "config.json", revision=revision, local_files_only=local_only)
    except (OSError, ValueError):
        return None
    return Path(file).parent


@lru_cache(maxsize=1)
def _answers(minute: float) -> bool:
    """It is asked anew in each minute."""
    try:
        get_session().head(constants.ENDPOINT, timeout=SECONDS_TO_ANSWER)
    except OSError:
        log.warning("The Hugging Face Hub does not answer, so only its cache is used.")
        return False
    return True
