"""Where commands keep what they could work out again."""

import os
from pathlib import Path

from keblm_ray.store.location import Location


def cache_folder() -> Location:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "keblm-ray")
    return Location.of(os.environ.get("KEBLM_CACHE") or default)
