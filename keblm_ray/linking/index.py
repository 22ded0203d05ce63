"""A dictionary with its vectors, kept on disk, and the exact search in it.

Both are named by fingerprints of what determines them, so a cached file is never out of date.
"""

import logging
import os
from collections.abc import Iterable, Iterator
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
from keblm_ray.linking.candidate import Candidate
from keblm_ray.linking.mentions import normalize
from keblm_ray.linking.search import nearest
from keblm_ray.model.encoder import Encoder, Pooling
from keblm_ray.sources.base import Source
from keblm_ray.sources.dictionaries import read_names
from keblm_ray.sources.files import signature
from keblm_ray.store import Location, fingerprint

log = logging.getLogger(__name__)

VERSION = 1
"""Raise it with any change to what a dictionary gives, or to how a name is embedded."""
NAMES_IN_A_FILE = 16_384
"""Embedding resumes after the last whole file, and a search holds one file's scores at a time."""
RESULTS_AT_ONCE = 2**19
DEEPER = 8
"""A concept has many names, so this many names are looked at for each concept that is wanted."""


class NameEncoding(NamedTuple):
    """How a name becomes a vector. It is the linking task's way, which a tuned model learnt."""

    strip_punctuation: bool
    max_length: int
    pooling: Pooling


@dataclass(frozen=True)
class NameIndex:
    names: pa.Table
    """A row for each normalised `text`, with the `concept_ids` and `names` that have it."""
    folder: Location
    """Of their unit vectors."""
    encoder: Encoder
    encoding: NameEncoding

    @classmethod
    def open(cls, source: Source, encoder: Encoder, model: str, encoding: NameEncoding) -> Self:
        """Reads and embeds what the cache lacks. `model` is the fingerprint of its weights."""
        files = [signature(file) for input in source.inputs() for file in input]
        settings = source.model_dump(mode="json", include=source.content_keys())
        settings |= {"_version": source.version} if source.version > 1 else {}
        content = fingerprint(VERSION, settings, files, encoding.strip_punctuation)
        table = _cache() / content / "names.arrow"
        if not table.exists():
            _store(table, _names_of(source, encoding.strip_punctuation))
        index = cls(_mapped(table), table.parent / fingerprint(model, encoding), encoder, encoding)
        index._embed_missing()
        return index

    def search(self, mentions: list[str], top: int) -> list[list[Candidate]]:
        """Equal names come first. Vectors cannot tell "HER2+" from "HER2-", nor two names apart
        that differ only in unknown characters or past the cut."""
        texts = [normalize(mention, self.encoding.strip_punctuation) for mention in mentions]
        near = self._near(self._readable(list(dict.fromkeys(texts))), top)
        rows = pc.index_in(pa.array(texts, pa.large_string()), self.names["text"]).to_pylist()
        answers = []
        for mention, text, row in zip(mentions, texts, rows, strict=True):
            equal = [] if row is None else list(self._candidates([(row, 1.0)]))
            equal.sort(key=lambda each: each.name.lower().split() != mention.lower().split())
            answers.append(_distinct(equal + near.get(text, []), top))
        return answers

    def _near(self, texts: list[str], top: int) -> dict[str, list[Candidate]]:
        found, depth = {}, DEEPER * top
        while texts:
            depth = min(depth, len(self.names))
            size = RESULTS_AT_ONCE // depth + 1
            for start in range(0, len(texts), size):
                part = texts[start : start + size]
                best = nearest(self._vectors(part), self._blocks(), depth)
                for text, own in zip(part, best, strict=True):
                    found[text] = _distinct(self._candidates(own), top)
            texts = [text for text in texts if len(found[text]) < top and depth < len(self.names)]
            depth *= DEEPER
        return found

    def _readable(self, texts: list[str]) -> list[str]:
        """An empty text, or one of unknown tokens alone, says nothing about what it is near."""
        tokenizer = self.encoder.tokenizer
        batch = tokenizer(texts, self.encoding.max_length)
        known = np.add.reduceat(~np.isin(batch.ids, tokenizer.special_ids), batch.offsets[:-1])
        return [text for text, count in zip(texts, known, strict=True) if count]

    def _candidates(self, best: list[tuple[int, float]]) -> Iterator[Candidate]:
        """Concepts that share a name come in the dictionary's order."""
        ids, names = self.names["concept_ids"], self.names["names"]
        for row, score in best:
            for id, name in zip(ids[row].as_py(), names[row].as_py(), strict=True):
                yield Candidate(concept_id=id, name=name, score=min(score, 1.0))

    def _vectors(self, texts: list[str]) -> Tensor:
        return unit(self.encoder.vectors(texts, self.encoding.pooling, self.encoding.max_length))

    def _files(self) -> dict[int, Location]:
        starts = range(0, len(self.names), NAMES_IN_A_FILE)
        return {start: self.folder / f"{NAMES_IN_A_FILE}-from-{start}.arrow" for start in starts}

    def _blocks(self) -> Iterator[Tensor]:
        for file in self._files().values():
            yield torch.tensor(_mapped(file)["vector"].chunk(0).to_numpy_ndarray())

    def _embed_missing(self) -> None:
        for start, file in self._files().items():
            if not file.exists():
                log.info(f"Embedding the dictionary: {start:,} of {len(self.names):,} names done.")
                texts = self.names["text"].slice(start, NAMES_IN_A_FILE).to_pylist()
                vectors = self._vectors(texts).cpu().numpy()
                column = pa.FixedShapeTensorArray.from_numpy_ndarray(vectors)
                _store(file, pa.table({"vector": column}))


def _distinct(candidates: Iterable[Candidate], top: int) -> list[Candidate]:
    found: dict[str, Candidate] = {}
    for each in candidates:
        found.setdefault(each.concept_id, each)
        if len(found) == top:
            break
    return list(found.values())


def _names_of(source: Source, strip_punctuation: bool) -> pa.Table:
    rows = read_names(source)
    names = (name for batch in rows.to_batches(65_536) for name in batch["name"].to_pylist())
    texts = pa.array((normalize(name, strip_punctuation) for name in names), pa.large_string())
    # Not `group_by`, whose groups are in no fixed order.
    coded = texts.dictionary_encode()
    rows = rows.take(np.argsort(coded.indices, kind="stable")).combine_chunks()
    offsets = np.concatenate([[0], np.bincount(coded.indices).cumsum()])
    columns = rows["concept_id"], rows["name"]
    lists = (pa.ListArray.from_arrays(offsets, column.chunk(0)) for column in columns)
    return pa.table([coded.dictionary, *lists], ["text", "concept_ids", "names"])


def _cache() -> Location:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "keblm-ray")
    return Location.of(os.environ.get("KEBLM_CACHE") or default) / "dictionaries"


def _mapped(file: Location) -> pa.Table:
    try:
        return file.map_table()
    except pa.ArrowInvalid:
        raise InputError(f"{file} is damaged. Delete it: it is only a cache.") from None


def _store(file: Location, table: pa.Table) -> None:
    try:
        file.write_mappable(table, retry=False)
    except OSError as error:
        problem = f"Cannot write the cache. Set KEBLM_CACHE to another folder. {error}"
        raise OSError(problem) from None
