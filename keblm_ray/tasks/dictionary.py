"""The names that a mention is searched among."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Literal, Self, Union

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from keblm_ray.errors import InputError
from keblm_ray.sources import FORMATS
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.ctd import Ctd
from keblm_ray.sources.delimited import Sheet
from keblm_ray.sources.rrf import read_rrf
from keblm_ray.sources.tables import RawRows
from keblm_ray.sources.umls import COLUMNS, Umls
from keblm_ray.tasks.examples import concept_ids
from keblm_ray.tasks.formats.biosyn import BiosynNames
from keblm_ray.tasks.mentions import normalize

SCORES_AT_ONCE = 2**24
BY_FILE_NAME = {
    "umls": r"META|MRCONSO.*",
    "ctd": r"CTD_.*",
    "obo": r".*\.obo",
    "biosyn": r".*\.txt",
    "table": r".*\.(csv|tsv|jsonl|ndjson|parquet)",
}


class UmlsNames(Umls):
    """MRCONSO alone."""

    ids: Literal["cui", "code"] = "cui"
    """`code` is each vocabulary's own id, such as SNOMED CT's."""

    def inputs(self) -> list[Input]:
        return [parts for parts in super().inputs() if parts[0].name.upper().startswith("MRCONSO")]

    def parse(self, input: Input, rows: RawRows) -> None:
        columns = COLUMNS["MRCONSO"].split()
        if self.ids == "code":
            columns = [{"CUI": "cui", "code": "CUI"}.get(each, each) for each in columns]
        for block in read_rrf(input, columns, [each for each in columns if each.isupper()]):
            self._add_names(block, rows)


def _with_format(spec: object) -> object:
    """A bare path is a source, and a source without a format has that of its file's name."""
    spec = {"path": spec} if isinstance(spec, str) else spec
    if not isinstance(spec, dict) or "format" in spec or not isinstance(spec.get("path"), str):
        return spec
    name = spec["path"].rstrip("/").rpartition("/")[2]
    for format, pattern in BY_FILE_NAME.items():
        if re.fullmatch(rf"(?:{pattern})(\.gz|\.bz2|\.zst)?", name, re.IGNORECASE):
            return spec | {"format": format}
    raise ValueError("its name does not tell its format. Write {format: FORMAT, path: PATH}")


if TYPE_CHECKING:
    NameSource = Source
else:
    _KINDS = {name: kind for name, kind in FORMATS.items() if "names" in kind.tables}
    _KINDS |= {"umls": UmlsNames, "biosyn": BiosynNames}
    NameSource = Annotated[
        Union[*_KINDS.values()], Field(discriminator="format"), BeforeValidator(_with_format)
    ]


@dataclass(frozen=True)
class Dictionary:
    """Rows of a name and its concept. A concept may have several ids, with bars between them."""

    names: list[str]
    concepts: list[str]

    @classmethod
    def read(cls, source: Source, strip_punctuation: bool) -> Self:
        table, others = source.read().tables["names"], _other_ids(source)
        if not len(table):
            raise InputError(f"{source.path} has no names.")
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

        def expand(scores: list[float], places: list[int]) -> Iterator[tuple[int, float]]:
            for score, place in zip(scores, places, strict=True):
                yield from ((row, score) for row in rows[place])

        found = []
        with torch.autocast(names.device.type, enabled=False):
            for block in queries.split(max(1, SCORES_AT_ONCE // len(names))):
                scores, places = (block @ names.T).topk(min(count, len(names)))
                best = map(expand, scores.tolist(), places.tolist())
                found += [list(islice(each, count)) for each in best]
        return found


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
    sheets = [Sheet(file, ["Definition", "ParentIDs"]) for [file] in source.inputs()]
    rows = (cells for s in sheets if s.has(*columns) for _, cells in s.rows(columns, comments=True))
    return {id: f"{id}|{others}" for id, others in rows if others}
