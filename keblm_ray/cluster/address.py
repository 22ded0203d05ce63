"""The cluster that a command was given, if any. Finding it out imports no Ray."""

import os
import re
from contextlib import suppress

import psutil


def cluster_address() -> str | None:
    """`ray symmetric-run` starts a cluster for its command, and tells it nothing."""
    if address := os.environ.get("RAY_ADDRESS"):
        return address
    for parent in psutil.Process().parents():
        with suppress(psutil.Error):
            line = " ".join(words := parent.cmdline())
            if "symmetric-run" in words and (found := re.search(r"--address[ =](\S+)", line)):
                return found[1]
    return None
