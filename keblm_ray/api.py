"""Defines the Python functions that do what a command does, and show the same progress."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass

from keblm_ray.cli.progress import showing_progress
from keblm_ray.cluster.forking import fork_server
from keblm_ray.config.settings import as_overrides
from keblm_ray.pretrain.driver import drive, open_run
from keblm_ray.pretrain.plan import make_plan
from keblm_ray.runs.folder import Overview

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Run:
    """Describes a finished run."""

    model: str
    """`load` opens the model from this folder."""
    report: str
    before: dict[str, float]
    """The backbone has these held-out scores, by metric."""
    after: dict[str, float]
    """The trained model has these."""


def run(
    recipe: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, object] | None = None,
) -> Run:
    """Does what `keblm run` does. `overrides` are by dotted key: {"adapters.synonyms.steps": 50}.

    Until it returns, whatever the process prints goes to the run's log.
    """
    changes = as_overrides(overrides or {})
    with fork_server():
        plan = make_plan(*open_run(os.fspath(recipe), changes, os.fspath(out) if out else None))
        drive(plan, showing_progress)
    for change in Overview.read(plan.run.overview).source_changes:
        log.warning(change)
    scores = plan.final.result()
    model, report = plan.run.model.uri, plan.run.report.uri
    return Run(model=model, report=report, before=scores.before, after=scores.after)
