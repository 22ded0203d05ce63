"""The names that a mention is searched among."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Self

from torch import Tensor

from keblm_ray.linking.mentions import normalize
from keblm_ray.linking.search import nearest
from keblm_ray.sources.base import Source
from keblm_ray.sources.ctd import Ctd
from keblm_ray.sources.delimited import Sheet
from keblm_ray.sources.dictionaries import read_names


@dataclass(frozen=True)
class Dictionary:
    """Rows of a name and its concept. A concept may have several ids, with bars between them."""

    names: list[str]
    concepts: list[str]

    @classmethod
    def read(cls, source: Source, strip_punctuation: bool) -> Self:
        table, others = read_names(source), _other_ids(source)
        names = (normalize(name, strip_punctuation) for name in table["name"].to_pylist())
        concepts = (others.get(id, id) for id in table["concept_id"].to_pylist())
        return cls.of(zip(names, concepts, strict=True))

    @classmethod
    def of(cls, rows: Iterable[tuple[str, str]]) -> Self:
        distinct = dict.fromkeys(rows)
        return cls([name for name, _ in distinct], [concept for _, concept in distinct])

    def plus(self, rows: Iterable[tuple[str, str]]) -> Self:
        """With those rows whose names it lacks."""
        new = (row for row in rows if row[0] not in self.rows_named)
        return self.of([*zip(self.names, self.concepts, strict=True), *new])

    @cached_property
    def rows_named(self) -> dict[str, list[int]]:
        return _index((name, row) for row, name in enumerate(self.names))

    @cached_property
    def rows_with_id(self) -> dict[str, list[int]]:
        ids = {concept: concept_ids(concept) for concept in set(self.concepts)}
        return _index((id, row) for row, each in enumerate(self.concepts) for id in ids[each])

    def rows_of(self, ids: Iterable[str]) -> list[int]:
        return sorted({row for id in ids for row in self.rows_with_id.get(id, ())})

    def search(self, queries: Tensor, names: Tensor, count: int) -> list[list[tuple[int, float]]]:
        """Each query's best rows with their cosines, exactly. `names` are those of `rows_named`.

        Rows with one name come in the dictionary's order, so that rounding decides no tie.
        """
        rows = list(self.rows_named.values())
        return [
            list(islice(((row, score) for place, score in best for row in rows[place]), count))
            for best in nearest(queries, [names], count)
        ]


def concept_ids(cell: str) -> tuple[str, ...]:
    """`MESH:D1 | D2+OMIM:3` is D1, D2 and 3. Corpora leave out the prefixes that CTD writes."""
    ids = (re.sub(r"(?i)^(MESH|OMIM):\s*", "", id.strip()) for id in re.split(r"[|+]", cell))
    return tuple(id for id in ids if id not in ("", "-1"))


def _index(entries: Iterable[tuple[str, int]]) -> dict[str, list[int]]:
    index = defaultdict(list)
    for key, row in entries:
        index[key].append(row)
    return dict(index)


def _other_ids(source: Source) -> dict[str, str]:
    """MEDIC merges OMIM's diseases into MeSH's, and a corpus may use either id."""
    if not isinstance(source, Ctd):
        return {}
    columns = ("DiseaseID", "AltDiseaseIDs")
    sheets = [Sheet.with_columns(file, ["Definition", "ParentIDs"]) for [file] in source.inputs()]
    rows = (cells for s in sheets if s.has(*columns) for _, cells in s.rows(columns, comments=True))
    return {id: f"{id}|{others}" for id, others in rows if others}
