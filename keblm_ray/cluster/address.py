"""The cluster that a command was given, if any. Finding it out imports no Ray."""

import os
import re
from contextlib import suppress

import psutil


def cluster_address() -> str | None:
    """`ray symmetric-run` starts a cluster for its command, and tells it nothing."""
    if address := os.environ.get("RAY_ADDRESS"):
        return address
    with suppress(psutil.Error):  # Some sites hide the processes of other users.
        process = psutil.Process()
        while process := process.parent():
            words = process.cmdline()
            found = re.search(r"--address[ =](\S+)", " ".join(words))
            if found and "symmetric-run" in words:
                return found[1]
    return None
