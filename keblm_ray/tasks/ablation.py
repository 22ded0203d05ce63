"""The rows of the KEBLM paper's Table 7, and a control that it lacks, from one run's weights."""

from dataclasses import replace
from itertools import combinations

from keblm_ray.errors import InputError
from keblm_ray.model.bundle import Bundle

BASELINE, TEXT_ONLY = "backbone", "text-only"
MAX_ADAPTERS = 6
"""Each one more doubles the rows."""


def ablations(full: Bundle) -> dict[str, Bundle]:
    """Without consolidation, the fusion starts afresh and learns from the task alone."""
    if not full.adapters or full.manifest.finetuned:
        raise InputError(f"--run: {full.name} is not a pretraining run, or the model of one.")
    if (count := len(full.adapters)) > MAX_ADAPTERS:
        raise InputError(
            f"--run: {count} adapters have too many subsets. {MAX_ADAPTERS} is the most."
        )
    fresh = replace(full, has_trained_fusion=False)
    subsets = (
        each for size in range(count - 1, 0, -1) for each in combinations(full.adapters, size)
    )
    return {
        "full": full,
        "no-consolidation": fresh,
        **{f"no-consolidation-only-{'+'.join(s)}": replace(fresh, adapters=s) for s in subsets},
        "untrained-adapters": replace(fresh, has_trained_adapters=False),
        BASELINE: replace(full, adapters=()),
    }
