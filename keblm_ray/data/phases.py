"""A build is a series of phases, and a phase is a list of jobs that can run side by side.

A job stores its own result, and then a record. So no rows pass through the driver, and a build that
was interrupted asks only for the jobs that have no record.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest

Job = Callable[[], None]
Build = Iterator[list[Job]]
"""Asked for its next phase only when the jobs of the last one have all ended."""


def run_builds(builds: Iterable[Build], run: Callable[[list[Job]], object]) -> None:
    """All first phases at once, then all second ones, and so on."""
    for phases in zip_longest(*builds):
        run([job for jobs in phases for job in jobs or []])
