"""No other code knows what earlier releases stored.

Migration moves no file. A record is upgraded in memory whenever it is read, so read-only commands
write nothing. A command that drives a run then replaces `run.json` or `study.json` in one write,
which is whole or absent on a disk and in an object store.

| Format | What differs from the next |
| --- | --- |
| 1 | `run.json` was an empty mark, nothing had checksums, and a trial's tensors had other names |
| 2 | `run.json` had the defaults of Python classes, and a recipe's keys could imply its method |

Loading a model imports this module, so it imports nothing heavy.
"""

import json
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import yaml

from keblm_ray.config.settings import read_yaml
from keblm_ray.store import Location, fingerprint
from keblm_ray.store.record import FORMAT, safetensors_metadata

if TYPE_CHECKING:
    from torch import Tensor

    from keblm_ray.model.backbone import Backbone, Pooling
    from keblm_ray.model.loader import SavedModel
    from keblm_ray.model.manifest import Manifest
    from keblm_ray.sources.base import Input, Source

Fields = dict[str, Any]

_FORMAT_1_DEFAULTS = """
Recipe: {revision: null, reduction_factor: 4, seed: 0, device: auto, cpus_per_worker: 0.25}
Holdout: {share: 0.05, limit: 1000, seed: 0}
Weights: {words: 4, pairs: 1, triples: 1}
Ratio: {text: 4, triples: 3}
Source: &source {skip_bad_files: false, licence: null}
BiosynNames: {<<: *source, format: biosyn, namespace: biosyn}
Chebi20: {<<: *source, format: chebi20, namespace: pubchem, min_words: 10}
Ctd: {<<: *source, format: ctd, namespace: ctd}
Hpoa: {<<: *source, format: hpoa, namespace: obo}
MimicNotes: {<<: *source, format: mimic-notes, namespace: mimic, categories: null,
  placeholders: drop}
Msi: {<<: *source, format: msi, namespace: msi}
Obo: {<<: *source, format: obo, namespace: obo, scopes: [EXACT]}
Pubmed: {<<: *source, format: pubmed, namespace: pubmed}
Table: {<<: *source, format: table, namespace: table, columns: {}}
Text: {<<: *source, format: text, namespace: text, document: line}
TwoColumns: {<<: *source, format: two-column, namespace: table}
Umls: &umls {<<: *source, format: umls, namespace: umls, languages: [ENG], vocabularies: null,
  suppressed: false}
UmlsNames: {<<: *umls, ids: cui}
Optimization: &optimization {epochs: 1, steps: null, lr: null, tiny_lr: 0.002, warmup: 0.06,
  weight_decay: 0, clip: 1, dropout: null, precision: auto}
Objective: &objective {<<: *optimization, sources: null, held_out: {}, workers: null,
  micro_batch_size: null, data_tasks: null, zero: 1, compile: false,
  activation_checkpointing: false, checkpoint_every: 1000, checkpoint_minutes: 5, max_restarts: 3,
  log_every: 10, score_every: null}
MultiSimilarity: &similarity {alpha: 2, beta: 50, base: 0.5, epsilon: 0.2}
Descriptions: {<<: *objective, objective: descriptions, batch_size: 64, max_length: 128,
  mask_share: 0.15, per_concept: null}
Relations: {<<: *objective, objective: relations, batch_size: 32, max_length: 128, negatives: 8,
  held_out_negatives: 15, margin: 1}
Synonyms: {<<: [*objective, *similarity], objective: synonyms, batch_size: 256, max_length: 25,
  pairs_per_concept: 50, candidates: 50000}
Triples: &triples {<<: *objective, objective: triples, batch_size: 64, max_length: 128}
RelationTokens: {<<: *triples, relation: token}
Consolidation: {<<: *objective, tiny_lr: 0.001, batch_size: 32, max_length: 512, clip: 0,
  mask_share: 0.15, replay: 0.5, replay_batch_size: null, replay_examples: 100000,
  replay_weight: 10}
Joint: {<<: *objective, tiny_lr: 0.0007, batch_size: 32, max_length: 150, mask_share: 0.15,
  knowledge: null, ratio: {}, weights: {}, pairs: next, sgd_steps: 0, sgd_lr: null}
Task: &task {<<: *optimization, train: null, dev: null, test: null, tune: all, head_lr: 0.001,
  seed: 0, workers: null, checkpoint_minutes: 5}
Linking: {<<: [*task, *similarity], task: linking, tiny_lr: 0.0005, epochs: 4, batch_size: 64,
  max_length: 25, dictionary: null, add_mentions: false, columns: {}, types: null, pooling: first,
  strip_punctuation: true, expand_abbreviations: true, split_composites: true, positives: 2,
  negatives: 0, easy_epochs: 1}
Pairs: {<<: *task, task: pairs, tiny_lr: 0.0003, epochs: 5, batch_size: 16, max_length: 512,
  columns: {}}
Tagging: {<<: *task, task: tagging, tiny_lr: 0.0003, epochs: 5, batch_size: 32, max_length: 150,
  types: null, as_type: null, span_correction: false}
"""
"""The first release had these defaults. They are by class, as format 2 would have stored them."""

_CLASSES = {
    "recipe": "Recipe",
    "joint": "Joint",
    "joint.knowledge": "RelationTokens",
    "keblm.descriptions": "Descriptions",
    "keblm.relations": "Relations",
    "keblm.synonyms": "Synonyms",
    "keblm.triples": "Triples",
    "keblm.consolidate": "Consolidation",
    "contrastive.descriptions": "DescriptionPairs",
    "contrastive.relations": "RelationPairs",
    "contrastive.synonyms": "SynonymPairs",
    "contrastive.triples": "Triples",
    "contrastive.consolidate": "ContrastiveConsolidation",
    "task.linking": "Linking",
    "task.pairs": "Pairs",
    "task.tagging": "Tagging",
    "source.biosyn": "BiosynNames",
    "source.mimic-notes": "MimicNotes",
    "source.two-column": "TwoColumns",
    **{
        f"source.{format}": format.capitalize()
        for format in "chebi20 ctd hpoa icd10cm msi obo omop pubmed snomed table text umls".split()  # noqa: SIM905
    },
}
"""Format 2 knew each kind of settings under this name."""
_NESTED_CLASSES = {"held_out": "Holdout", "ratio": "Ratio", "weights": "Weights"}

_TABLE_KEYS = {
    **dict.fromkeys(["header", "delimiter", "sheet", "root"]),
    **{"where": {}, "unless": {}, "quoting": True},
}
_ADDED_IN_FORMAT_2: dict[str, Fields] = {
    "recipe": {"evaluate": [], "exclude_task_names": False},
    "source": {"encoding": "utf-8"},
    "source.obo": {"language": "en", "relations": {}},
    "source.table": _TABLE_KEYS | {"split": {}, "relations": {}},
    "task": {"encoding": "utf-8", "dev_share": None},
    "task.linking": _TABLE_KEYS | {"ngram_weight": 0},
    "task.pairs": _TABLE_KEYS,
    "task.tagging": {"columns": {}},
}
"""A run may be older than these keys. Their values do what was done without them."""
_ADDED_IN_FORMAT_3: dict[str, Fields] = {
    f"contrastive.{name}": {"noise": 0, "int8": False}
    for name in ("descriptions", "relations", "synonyms")
}


def upgrade_metadata(fields: Fields, file: Location) -> Fields:
    """Returns the fields of a `run.json` or `study.json`, with its settings written out in full."""
    if fields["format"] >= 3:
        return fields
    if fields["format"] == 1:
        recipe = file.parent / "recipe.yaml"
        fields = _as_format_2(read_yaml(recipe) if recipe.exists() else {})
    defaults, classes = fields.pop("defaults"), _CLASSES
    if file.name == "study.json":
        classes = classes | {"source.umls": "UmlsNames"}
    versions = fields.pop("versions", {})
    settings = {
        kind: _kept_settings(kind, name, defaults, versions)
        for kind, name in classes.items()
        if name in defaults
    }
    return fields | {
        "format": FORMAT,
        "first_format": fields["format"],
        "settings": settings,
        "default_method": _default_method(fields.get("method"), defaults, versions),
        # Format 1 named an adapter's examples by the settings of its loss too.
        "example_salts": fields.get("first_adapters", {}),
    }


def _default_method(latest: str | None, defaults: Fields, versions: dict[str, int]) -> str | None:
    """Returns the run's method, or None if it has stages of both, so that its recipe decides."""
    if "method" not in defaults["Recipe"]:  # The run began before there was a choice.
        return "keblm"
    if latest != "keblm":
        return "contrastive"
    return None if "ContrastiveConsolidation" in versions else "keblm"


def has_earlier_demo(first_format: int) -> bool:
    """Says whether a demo that began in this format has a recipe other than today's."""
    return first_format < 3


def implied_method(recipe: Fields) -> str:
    """Returns the method that format 2 read from the keys of a recipe that named none."""
    adapters, fusion = (recipe.get(key) for key in ("adapters", "consolidate"))
    fusion = fusion if isinstance(fusion, dict) else {}
    if "fusion" in fusion:
        return "contrastive"
    keblm_keys = {"mask_share", "per_concept", "negatives", "margin"}
    keblm_keys |= {"alpha", "beta", "base", "epsilon"}
    for keys in adapters.values() if isinstance(adapters, dict) else ():
        if isinstance(keys, dict) and (keys.get("objective") == "triples" or keblm_keys & {*keys}):
            return "keblm"
    return "keblm" if fusion.get("replay") == 0 or "replay_weight" in fusion else "contrastive"


def method_of_model(recipe: Fields) -> str:
    """Returns the method of a manifest's recipe, which may be from before there was a choice."""
    return recipe.get("method", "keblm")


def table_rows_of_model(folder: Location, manifest: "Manifest") -> dict[str, dict[str, int]]:
    """Stands in for a manifest's `table_rows`, with upper bounds from the overview of its run."""
    with suppress(OSError, ValueError, KeyError):
        overview = json.loads((folder.parent / "overview.json").read_bytes())
        recipe: Fields = manifest.recipe
        namespace_of = {name: source["namespace"] for name, source in recipe["sources"].items()}

        def rows(sources: list[str]) -> dict[str, int]:
            total, namespaces = Counter[str](), {namespace_of[name] for name in sources}
            for name in (name for name in namespace_of if namespace_of[name] in namespaces):
                counts = overview["sources"][name]["rows"]
                total.update(counts)
                total["concepts"] += 0 if counts.get("concepts") else counts.get("descriptions", 0)
            return dict(total)

        if manifest.fingerprint in overview["stages"].values():
            return {stage: rows(made["sources"]) for stage, made in overview["examples"].items()}
    return {}


def _as_format_2(recipe: Fields) -> Fields:
    """Returns what format 2 would have stored for a format-1 run with this `recipe.yaml`."""
    defaults, commit = yaml.safe_load(_FORMAT_1_DEFAULTS), recipe.get("revision")
    return {
        "format": 1,
        "defaults": defaults,
        "versions": dict.fromkeys(defaults, 1),
        "revisions": {f"{recipe['backbone']}@main": commit} if commit else {},
        "first_adapters": recipe.get("adapters", {}),
    }


def _kept_settings(kind: str, name: str, defaults: Fields, versions: dict[str, int]) -> Fields:
    """Returns the fields of a `KeptSettings`, from those that were stored for the class `name`."""
    values: Fields = {}
    for key, value in defaults[name].items():
        if key in _NESTED_CLASSES:
            nested = defaults[_NESTED_CLASSES[key]] | value
            values |= {f"{key}.{inner}": nested[inner] for inner in nested}
        else:
            values[key] = value
    later = _ADDED_IN_FORMAT_2.get(kind.partition(".")[0], {}) | _ADDED_IN_FORMAT_2.get(kind, {})
    later |= _ADDED_IN_FORMAT_3.get(kind, {})
    return {
        "defaults": later | values,
        "added": [key for key in later if key not in values],
        "versions": [versions[name]] if name in versions else [],
    }


def earlier_inputs(source: "Source", version: int) -> list["Input"]:
    """Returns the inputs that an earlier version of the source's reader took from its path."""
    if source.format == "table" and version == 1:
        pattern = r".*\.(csv|tsv|jsonl|ndjson|parquet)"
        return [(file,) for file in source.files() if file.is_named(pattern)] or source.inputs()
    return source.inputs()


def upgrade_task_settings(task: str, settings: Fields) -> Fields:
    """Returns all the settings that a fine-tuned model's answers depend on."""
    return {"ngram_weight": 0} | settings if task == "linking" else settings


def with_earlier_pooling(backbone: "Backbone", pinned: dict[str, "Pooling | None"]) -> "Backbone":
    """Gives a sentence encoder all that formats 1 and 2 read of it: a lone mean or first token.

    A run or fine-tuning that began then goes on so. `pinned` has what it stored, by commit.
    """
    from keblm_ray.model.pooling import BARE
    from keblm_ray.model.sentence_files import pooling_modes

    if backbone.revision in pinned:
        pooling = pinned[backbone.revision]
        return backbone.with_modules(BARE[pooling] if pooling else None)
    modes = pooling_modes(backbone)
    return backbone.with_modules(next((x for x in BARE.values() if x.modes == modes), None))


def without_unused_keys(dictionaries: Any) -> list[object]:
    """Leaves the keys that format 2 lacked out of a corpus's fingerprint, unless they are set."""
    return [
        [{key: value for key, value in keys.items() if (key, value) != ("under", None)}, *rest]
        for keys, *rest in dictionaries
    ]


def earlier_job_settings(job: str, settings: Fields, saved: "SavedModel") -> list[Fields]:
    """Returns the other settings under which format 2 stored the same predictions of a corpus.

    There, `embed` without a pooling used the one that the model was trained with, or else `first`.
    """
    trained = saved.pooling if saved.manifest.finetuned else saved.manifest.pooling
    is_implied = job == "Embed" and settings["pooling"] == trained
    return [settings | {"pooling": None}] if is_implied else []


def manifest_in_corpus(saved: "SavedModel") -> Fields:
    """Returns a model's manifest as the fingerprint of a stored corpus has it.

    A plain encoder's is made when it is loaded, so it keeps the versions that format 2 gave it.
    """
    fields = saved.manifest.model_dump(mode="json")
    return fields if saved.folder else fields | {"format": 1, "keblm_ray": "0.1.0"}


def upgrade_checkpoint(
    tensors: dict[str, "Tensor"], metadata: dict[str, str]
) -> tuple[dict[str, "Tensor"], dict[str, str]]:
    """Returns a checkpoint's tensors and safetensors metadata, under today's names.

    In format 1, a trial had its progress in a tensor, and its others were `NAME/now` and
    `NAME/KIND`, where they are now `NAME` and `KIND/NAME`.
    """
    if "history" not in tensors:
        return tensors, metadata
    progress = tensors.pop("history").numpy().tobytes().decode(errors="replace")
    renamed = {"/".join(key.split("/")[::-1]).removeprefix("now/"): tensors[key] for key in tensors}
    return renamed, {"progress": progress}


def damaged_without_checksums(folder: Location, names: Iterable[str]) -> Location | None:
    """Returns the first of these files that is missing or cut short, as far as it tells itself."""
    for name in names:
        if not _is_whole(folder / name):
            return folder / name
    return None


def damaged_stage_file(weights: Location, head: Location) -> Location | None:
    """Returns what is missing or cut short of a format-1 stage, which has no checksums."""
    names = weights.files()
    if not {"json", "safetensors"} <= {name.rpartition(".")[2] for name in names}:
        return weights
    if head.exists() and not _is_whole(head):
        return head
    return damaged_without_checksums(weights, names)


def _is_whole(file: Location) -> bool:
    with suppress(FileNotFoundError, ValueError, KeyError, AttributeError):
        if file.name.endswith(".json"):
            json.loads(file.read_bytes())
        elif file.name.endswith(".safetensors"):
            safetensors_metadata(file)
        return True
    return False


def split_content(data: Any, split: str, format: int) -> object:
    """Returns what a task's split was known by in that format, in trials' names and in results.

    Formats 1 and 2 knew a linking split by its texts and ids as the first release read them, faults
    and all. Any other value would have stored linkers train again.
    """
    if format >= 3 or not hasattr(data, "dictionaries"):
        return data.content(split)
    dictionary = data.dictionaries[split]
    strips = dictionary.strip_punctuation
    ids = dictionary.concepts["concept_id"].to_pylist()
    if data.sources[split].format == "ctd":
        alternatives = dictionary.concepts["alt_ids"].to_pylist()
        ids = ["|".join([id, *others]) for id, others in zip(ids, alternatives, strict=True)]
    given = dictionary.names[: len(dictionary.names) - dictionary.added].to_pydict()
    pairs = zip(given["name"], given["concept"], strict=True)
    rows = [(_first_text(name, strips), ids[concept]) for name, concept in pairs]

    known, splits = {text for text, _ in rows}, list(data.queries)
    for earlier in splits[: splits.index(split)] if data.adds_mentions else ():
        for mention in _first_mentions(data.queries[earlier], strips):
            parts, gold = mention["parts"], mention["concepts"]
            cells = gold if len(gold) == len(parts) else ["|".join(gold)] * len(parts)
            rows += [row for row in zip(parts, cells, strict=True) if row[0] not in known]
    names, concepts = zip(*dict.fromkeys(rows), strict=True)
    return list(_first_mentions(data.queries[split], strips)), names, concepts


def split_fingerprint(data: Any, split: str, format: int) -> str:
    return fingerprint(split_content(data, split, format))


def _first_mentions(queries: Iterable[Any], strips: bool) -> Iterator[Fields]:
    for query in queries:
        cells = re.split(r"[|+]", query.id_cell)
        ids = (re.sub(r"(?i)^(MESH|OMIM):\s*", "", cell.strip()) for cell in cells)
        if concepts := [id for id in ids if id not in ("", "-1")]:
            parts = query.text.split("|") if "|" in query.text else query.parts
            texts = [_first_text(part, strips) for part in parts]
            yield {"id": query.id, "document": query.document, "parts": texts, "concepts": concepts}


def excluded_names(names: frozenset[str], data: Iterable[Any], format: int) -> list[str]:
    """Returns the `names` that tasks hold out, as the fingerprints of a run in that format do.

    Format 2 spelt names in another way. That misread no source, so its stages are kept.
    """
    if format >= 3 or not names:
        return sorted(names)
    spelt = set[str]()
    for task in (task for task in data if hasattr(task, "dictionaries")):
        for split in task.scored:
            dictionary = task.dictionaries[split]
            spell = partial(_second_text, strips=dictionary.strip_punctuation)
            known = set(map(spell, dictionary.names["name"].to_pylist()))
            parts = {part for query in task.splits[split] for part in query.parts}
            spelt.update(_second_text(part, True) for part in parts if spell(part) not in known)
    return sorted(spelt)


_PUNCTUATION = str.maketrans(dict.fromkeys(string.punctuation, " "))
_DASHES = str.maketrans(dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", " "))


def _second_text(text: str, strips: bool) -> str:
    text = unicodedata.normalize("NFC", text)
    bare = text.translate(_PUNCTUATION | _DASHES) if strips else text
    return _first_text(bare.strip() or text, strips=False)


def _first_text(text: str, strips: bool) -> str:
    bare = text.translate(_PUNCTUATION) if strips else text
    return " ".join((bare.strip() or text).lower().split())
