"""Whether to ask the Hugging Face Hub for a model, or only its cache."""

import logging
import time
from functools import lru_cache
from pathlib import Path

from huggingface_hub import constants, get_session

log = logging.getLogger(__name__)

SECONDS_TO_ANSWER = 5


def is_local_only(name: str) -> bool:
    """On a node without internet, the hub's library would retry each file for over 20 seconds."""
    return Path(name).is_dir() or constants.HF_HUB_OFFLINE or not _answers(time.monotonic() // 60)


@lru_cache(maxsize=1)
def _answers(minute: float) -> bool:
    """It is asked anew in each minute."""
    try:
        get_session().head(constants.ENDPOINT, timeout=SECONDS_TO_ANSWER)
    except OSError:
        log.warning("The Hugging Face Hub does not answer, so only its cache is used.")
        return False
    return True
