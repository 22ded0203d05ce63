"""Runs one node's Ray for `cluster/slurm.sbatch`: `python -m ... FILE ray start --block ...`.

Slurm signals all of a job's steps at once, but the driver needs Ray for its last checkpoint. So the
node takes no stop signal, and ends when the script deletes FILE.
"""

import errno
import subprocess
import sys
import time
from pathlib import Path

from keblm_ray.cluster.cleanup import private_folder, process_group
from keblm_ray.cluster.signals import blocking_signals

SECONDS_BETWEEN_POLLS = 1


def run_node(while_exists: Path, command: list[str]) -> int:
    """Returns Ray's exit status if it ends by itself. A stop signal takes effect at the end."""
    # A site's TMPDIR is often too long for the paths of Ray's sockets.
    with blocking_signals(), private_folder("/tmp") as folder, process_group() as group:
        # Ray opens the folder that it is given to every user, so that is not the private one.
        ray = subprocess.Popen([*command, f"--temp-dir={folder / 'ray'}"], process_group=group)
        while ray.poll() is None and _exists(while_exists):
            time.sleep(SECONDS_BETWEEN_POLLS)
        return ray.returncode or 0


def _exists(file: Path) -> bool:
    """Opens the file, since NFS may answer `stat` from a cache that is a minute old."""
    try:
        file.read_bytes()
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ESTALE)
    return True


if __name__ == "__main__":
    sys.exit(run_node(Path(sys.argv[1]), sys.argv[2:]))
