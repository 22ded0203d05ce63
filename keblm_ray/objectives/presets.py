"""Says which loss a recipe's `method` gives each kind of knowledge."""

from typing import Literal

from keblm_ray.config.registry import Registry
from keblm_ray.objectives.base import Objective
from keblm_ray.objectives.consolidation import Consolidation, ContrastiveConsolidation
from keblm_ray.objectives.descriptions import DescriptionsInfoNCE, DescriptionsMaskedLM
from keblm_ray.objectives.relations import RelationsInfoNCE, RelationsMargin
from keblm_ray.objectives.synonyms import SynonymsInfoNCE, SynonymsMultiSimilarity

Method = Literal["contrastive", "keblm"]

OBJECTIVES = Registry[Objective]("keblm_ray.objectives", "objective", Objective)
"""It maps an adapter's `objective` to its class by the default method."""

PRESETS: dict[Method, dict[str, type[Objective]]] = {
    "contrastive": {
        "descriptions": DescriptionsInfoNCE,
        "relations": RelationsInfoNCE,
        "synonyms": SynonymsInfoNCE,
        "consolidate": ContrastiveConsolidation,
    },
    "keblm": {
        "descriptions": DescriptionsMaskedLM,
        "relations": RelationsMargin,
        "synonyms": SynonymsMultiSimilarity,
        "consolidate": Consolidation,
    },
}
"""An objective that is not here, such as `triples` or a plugin's, has one loss by any method."""


def objective_class(name: str, method: Method) -> type[Objective]:
    return PRESETS[method].get(name, OBJECTIVES[name])
