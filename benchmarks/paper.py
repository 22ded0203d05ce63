"""Gives the size of the KEBLM paper's data, and plans its recipe on generated files."""

from benchmarks.corpus import TOKENIZER
from benchmarks.scaling import BATCH_SIZES
from keblm_ray.pretrain.plan import Plan, make_plan
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.recipe import Recipe
from keblm_ray.runs.stage import Stage
from keblm_ray.store import Location

CONCEPTS = 4_000_000
PER_CONCEPT = 104
"""With this limit, `CONCEPTS` generated concepts give a little over 130 million descriptions."""
PUBMED_FILES = 1300
PUBMED_BYTES = 45e9
"""PubMed takes this many bytes as gzip."""
ABSTRACTS = 33_400_000
"""This many generated abstracts have as much text as PubMed's 30 million, which is 43 GB."""
FEW = 100
"""The source that is not being measured has this many records, since the recipe needs both."""


def open_plan(root: Location, per_concept: int = PER_CONCEPT, backbone: str = TOKENIZER) -> Plan:
    """Plans a run in `root`/run, which reads the folders `umls` and `pubmed` in `root`/sources."""
    *adapters, consolidate = ({"objective": k, "batch_size": n} for k, n in BATCH_SIZES.items())
    adapters[0]["per_concept"] = per_concept
    recipe = {
        "backbone": backbone,
        "method": "keblm",
        "sources": {
            kind: {"format": kind, "path": (root / "sources" / kind).uri}
            for kind in ("umls", "pubmed")
        },
        "adapters": {adapter["objective"]: adapter for adapter in adapters},
        "consolidate": {"batch_size": consolidate["batch_size"], "replay": 0},
    }
    plan = make_plan(Recipe.model_validate(recipe), RunFolder(root / "run"))
    plan.run.open(plan.metadata)
    return plan


def stage_of(plan: Plan, name: str) -> Stage:
    return next(stage for stage in plan.stages if stage.name == name)
