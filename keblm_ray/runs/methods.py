"""The two methods by which adapters learn, and which of them a recipe means."""

from typing import get_args

from keblm_ray.objectives import adapter_objectives
from keblm_ray.objectives.base import Method

OBJECTIVES = {method: adapter_objectives(method) for method in get_args(Method)}


def implied_method(adapters: object, consolidate: object) -> Method:
    """For a recipe that names none. One that tunes KEBLM's losses has to go on working."""
    entries = adapters.values() if isinstance(adapters, dict) else ()
    fusing = consolidate if isinstance(consolidate, dict) else {}
    if "fusion" in fusing:
        return "contrastive"
    fuses_as_keblm = fusing.get("replay") == 0 or "replay_weight" in fusing
    return "keblm" if fuses_as_keblm or any(map(_needs_keblm, entries)) else "contrastive"


def _needs_keblm(adapter: object) -> bool:
    if not isinstance(adapter, dict) or str(adapter.get("objective")) not in OBJECTIVES["keblm"]:
        return False
    paper, ours = (OBJECTIVES[method][adapter["objective"]] for method in ("keblm", "contrastive"))
    if ours.method == "keblm":  # It has no contrastive form.
        return True
    return not (paper.model_fields.keys() - ours.model_fields.keys()).isdisjoint(adapter)
