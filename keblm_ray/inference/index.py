"""A dictionary with its vectors, kept on disk, and the exact search in it.

Both are named by fingerprints of what determines them, so a cached file is never out of date.
"""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn.functional import normalize as unit

from keblm_ray.errors import InputError
from keblm_ray.inference.answers import Candidate
from keblm_ray.model.search import nearest
from keblm_ray.model.view import Pooling, View
from keblm_ray.settings import fingerprint
from keblm_ray.sources.base import Source
from keblm_ray.sources.files import signature
from keblm_ray.storage import FORMAT, Location
from keblm_ray.tasks.base import Task
from keblm_ray.tasks.linking import Linking
from keblm_ray.tasks.mentions import normalize

log = logging.getLogger(__name__)

NAMES_IN_A_FILE = 16_384
"""Embedding resumes after the last whole file, and a search holds one file's scores at a time."""
DEEPER = 8
"""A concept has many names, so this many names are looked at for each concept that is wanted."""


class Spelling(NamedTuple):
    """How a name becomes a vector. It is the linking task's way, so that its scores hold here."""

    strip_punctuation: bool
    max_length: int
    pooling: Pooling

    @classmethod
    def of(cls, task: Task | None) -> Self:
        task = task if isinstance(task, Linking) else Linking(format="table")
        return cls(task.strip_punctuation, task.max_length, task.pooling)


@dataclass(frozen=True)
class Index:
    names: pa.Table
    """A row for each normalised `text`, with the `concept_ids` and `names` that have it."""
    folder: Location
    """Of their unit vectors."""
    view: View
    spelling: Spelling

    @classmethod
    def open(cls, source: Source, view: View, model: str, spelling: Spelling) -> Self:
        """Reads and embeds what the cache lacks. `model` is the fingerprint of its weights."""
        files = [signature(file) for input in source.inputs() for file in input]
        content = fingerprint(FORMAT, source.content_keys(), files, spelling.strip_punctuation)
        table = _cache() / content / "names.arrow"
        if not table.exists():
            _store(table, _names_of(source, spelling.strip_punctuation))
        index = cls(table.map_table(), table.parent / fingerprint(model, spelling), view, spelling)
        index._embed_missing()
        return index

    def search(self, mentions: list[str], top: int) -> list[list[Candidate]]:
        texts = [normalize(mention, self.spelling.strip_punctuation) for mention in mentions]
        distinct = list(dict.fromkeys(texts))
        equal = pc.index_in(pa.array(distinct, pa.large_string()), self.names["text"]).to_pylist()
        # Names that differ only in unknown characters, or past the cut, have equal vectors.
        first = {
            t: [] if at is None else [(at, 1.0)] for t, at in zip(distinct, equal, strict=True)
        }
        found = {text: self._concepts(own, top) for text, own in first.items() if own}

        left = self._readable(distinct)
        depth = DEEPER * top
        while left:
            best = nearest(self._vectors(left), self._blocks(), depth)
            for text, own in zip(left, best, strict=True):
                found[text] = self._concepts(first[text] + own, top)
            left = [text for text in left if len(found[text]) < top and depth < len(self.names)]
            depth *= DEEPER
        return [list(found.get(text, ())) for text in texts]

    def _readable(self, texts: list[str]) -> list[str]:
        """An empty text, or one of unknown tokens alone, says nothing about what it is near."""
        tokenizer = self.view.tokenizer
        batch = tokenizer(texts, self.spelling.max_length)
        known = np.add.reduceat(~np.isin(batch.ids, tokenizer.special_ids), batch.offsets[:-1])
        return [text for text, count in zip(texts, known, strict=True) if count]

    def _concepts(self, best: list[tuple[int, float]], top: int) -> list[Candidate]:
        """Concepts that share a name come in the dictionary's order."""
        found: dict[str, Candidate] = {}
        ids, names = self.names["concept_ids"], self.names["names"]
        for row, score in best:
            for id, name in zip(ids[row].as_py(), names[row].as_py(), strict=True):
                found.setdefault(id, Candidate(id, name, min(score, 1.0)))
                if len(found) == top:
                    return list(found.values())
        return list(found.values())

    def _vectors(self, texts: list[str]) -> Tensor:
        return unit(self.view.vectors(texts, self.spelling.pooling, self.spelling.max_length))

    def _files(self) -> dict[int, Location]:
        starts = range(0, len(self.names), NAMES_IN_A_FILE)
        return {start: self.folder / f"{NAMES_IN_A_FILE}-from-{start}.arrow" for start in starts}

    def _blocks(self) -> Iterator[Tensor]:
        for file in self._files().values():
            yield torch.tensor(file.map_table()["vector"].chunk(0).to_numpy_ndarray())

    def _embed_missing(self) -> None:
        for start, file in self._files().items():
            if not file.exists():
                log.info(f"Embedding the dictionary: {start:,} of {len(self.names):,} names done.")
                texts = self.names["text"].slice(start, NAMES_IN_A_FILE).to_pylist()
                vectors = self._vectors(texts).cpu().numpy()
                _store(
                    file, pa.table({"vector": pa.FixedShapeTensorArray.from_numpy_ndarray(vectors)})
                )


def _names_of(source: Source, strip_punctuation: bool) -> pa.Table:
    reading = source.read()
    for problem in reading.tally.skipped:
        log.warning("Skipped a file. %s", problem)
    if not len(rows := reading.tables["names"]):
        raise InputError(f"{source.path} has no names.")
    names = (name for batch in rows.to_batches(65_536) for name in batch["name"].to_pylist())
    texts = pa.array((normalize(name, strip_punctuation) for name in names), pa.large_string())
    # Not `group_by`, whose groups are in no fixed order.
    coded = texts.dictionary_encode()
    rows = rows.take(np.argsort(coded.indices, kind="stable")).combine_chunks()
    offsets = np.concatenate([[0], np.bincount(coded.indices).cumsum()])
    lists = (
        pa.ListArray.from_arrays(offsets, rows[key].chunk(0)) for key in ("concept_id", "name")
    )
    return pa.table([coded.dictionary, *lists], ["text", "concept_ids", "names"])


def _cache() -> Location:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "keblm-ray")
    return Location.of(os.environ.get("KEBLM_CACHE") or default) / "dictionaries"


def _store(file: Location, table: pa.Table) -> None:
    try:
        file.write_mappable(table, patient=False)
    except OSError as error:
        raise OSError(
            f"Cannot write the cache. Set KEBLM_CACHE to another folder. {error}"
        ) from None
