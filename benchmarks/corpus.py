"""Prepares the benchmarks' real text, from the Human Phenotype Ontology and PubMed."""

from collections.abc import Iterable
from pathlib import Path

from keblm_ray.config.settings import override, validate
from keblm_ray.data.shards import Build, run_builds, run_here
from keblm_ray.errors import InputError
from keblm_ray.pretrain.plan import Plan, make_plan, table_builds
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.recipe import Recipe
from keblm_ray.store import Location

TOKENIZER = "google/bert_uncased_L-2_H-128_A-2"
"""This is the smallest download that has BERT-base's vocabulary."""
FILES = {
    "obo": "hpo/hp.obo.gz",
    "hpoa": "hpo/phenotype.hpoa.gz",
    "pubmed": "pubmed/pubmed21n1298.xml.gz",
}
DATA_HELP = f"a folder with {', '.join(FILES.values())}"
WITH_ADAPTERS = {
    "method": "keblm",
    "adapters": {name: {"objective": name} for name in ("descriptions", "relations", "synonyms")},
    "consolidate": {"sources": ["pubmed"], "replay": 0},
}
FOR_MENTIONS = {"adapters": {"mentions": {"objective": "mentions", "sources": ["obo", "pubmed"]}}}
JOINTLY = {"joint": {"text": ["pubmed"]}}


def build_here(builds: Iterable[Build]) -> None:
    """Runs the builds in this process, without Ray."""
    run_builds(builds, run_here)


def prepared_plan(
    data: Path, out: Path, backbone: str = TOKENIZER, *overrides: str, stages: dict = WITH_ADAPTERS
) -> Plan:
    """Plans a run on the files in `data`, and builds its tables and examples in this process."""
    fields = {
        "backbone": backbone,
        "sources": {
            format: {"format": format, "path": str((data / file).resolve())}
            for format, file in FILES.items()
        },
        **stages,
    }
    run = RunFolder(Location.of(out))
    try:
        plan = make_plan(validate(Recipe, override(fields, overrides)), run)
    except InputError as error:
        raise SystemExit(f"Error: {error}") from None
    run.open(plan.metadata)
    build_here(table_builds(plan.tables).values())
    build_here(plan.example_builds().values())
    return plan
