"""Holds the concepts that a mention may mean, with their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keblm_ray.errors import DamageError
from keblm_ray.linking.acronyms import WrittenName, case_disagrees
from keblm_ray.linking.ids import concept_ids
from keblm_ray.linking.normalization import SPELLING, normalize
from keblm_ray.linking.quantities import quantities
from keblm_ray.sources.base import Source
from keblm_ray.sources.dictionaries import Names, read_names
from keblm_ray.sources.tables import drop_duplicates
from keblm_ray.store import Location, table_fingerprint

T = TypeVar("T")
FILES = "concepts.parquet", "names.parquet", "refused.parquet"
_TEXT, _COUNT = pa.string(), pa.int32()
CONCEPTS = pa.schema({"concept_id": _TEXT, "label": _TEXT, "alt_ids": pa.list_(_TEXT)})
NAMES = pa.schema(
    {"concept": _COUNT, "name": _TEXT, "text": _TEXT, "uses": _COUNT, "is_added": pa.bool_()}
    | {"quantities": pa.list_(_TEXT)},
    metadata={"spelling": str(SPELLING)},
)
"""Has the fields of `Name`, and the keys of the name's numbers, units and signs."""
REFUSED = pa.schema({"name": _TEXT, "text": _TEXT})
NAMES_AT_ONCE = 65_536


class Concept(NamedTuple):
    concept_id: str
    label: str
    alt_ids: list[str]


class Name(NamedTuple):
    concept: int
    """Points to a row of the dictionary's concepts."""
    name: str
    text: str
    """The search compares this text, which is the name normalized."""
    uses: int
    """This many labelled mentions have this text and this concept."""
    is_added: bool
    """An added name is only a labelled mention, and is in no file of names."""


class LabelledText(NamedTuple):
    text: str
    ids: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Dictionary:
    """Holds three Arrow tables, with the schemas `CONCEPTS`, `NAMES` and `REFUSED`."""

    concepts: pa.Table
    names: pa.Table
    """The names are in the order of their files."""
    refused: pa.Table
    """Holds each labelled mention that has no concept. Its `name` is null if none was stored."""
    strip_punctuation: bool

    @classmethod
    def read(cls, sources: Sequence[Source], strip_punctuation: bool) -> Self:
        return cls.of([read_names(source) for source in sources], strip_punctuation)

    @classmethod
    def of(cls, tables: Sequence[Names], strip_punctuation: bool) -> Self:
        """Merges sources' names. Equal ids are one concept, whose label is the first source's."""
        rows = pa.concat_tables(names.all for names in tables)
        rows = drop_duplicates(rows, rows.column_names)
        ids = pc.unique(rows["concept_id"])
        preferred = pa.concat_tables(names.preferred for names in tables)
        labels = preferred["name"].take(pc.index_in(ids, preferred["concept_id"]))
        others = _grouped(pair for names in tables for pair in names.alternative_ids)
        alt_ids = [list(dict.fromkeys(others.get(id, ()))) for id in ids.to_pylist()]
        unused = np.zeros(len(rows), np.int32)
        columns = {"concept": pc.index_in(rows["concept_id"], ids), "name": rows["name"]}
        columns |= {"uses": unused, "is_added": unused.astype(bool)}
        names = _with_spelling(pa.table(columns), strip_punctuation)
        concepts = pa.table([ids, labels, alt_ids], schema=CONCEPTS)
        refused = REFUSED.empty_table()
        return cls(concepts.combine_chunks(), names, refused, strip_punctuation)

    @classmethod
    def load(cls, folder: Location, strip_punctuation: bool) -> Self:
        """Reads the tables as they were stored, which may be in an earlier spelling."""
        concepts, names, refused = (_read_stored(folder / name) for name in FILES)
        return cls(concepts, names, refused, strip_punctuation)

    def store(self, folder: Location) -> None:
        for name, table in zip(FILES, (self.concepts, self.names, self.refused), strict=True):
            (folder / name).write_table(table)

    @property
    def has_todays_spelling(self) -> bool:
        return self.names.schema.metadata == NAMES.metadata

    def respelt(self) -> Self:
        """Returns a stored dictionary in today's spelling, with its labelled mentions."""
        rows = [
            {"name": name, "text": row["text"] if name is None else self.normalize(name)}
            for row in self.refused.to_pylist()
            for name in [row.get("name")]
        ]
        names = _with_spelling(self.names, self.strip_punctuation)
        return replace(self, names=names, refused=pa.Table.from_pylist(rows, REFUSED))

    @cached_property
    def fingerprint(self) -> str:
        return table_fingerprint(self.concepts, self.names.select(Name._fields), self.refused)

    @cached_property
    def has_case(self) -> bool:
        """Says whether case means anything here. Acronyms cannot show that, so long names do."""
        given = self.names["name"][: len(self.names) - self.added]
        sample = given.take(np.arange(0, len(given), 1 + len(given) // 1000)).to_pylist()
        long = [name for name in sample if len(name) > 8]
        is_in_capitals = sum(map(str.isupper, long)) > 0.9 * len(long)
        return not is_in_capitals and any(name != name.lower() for name in sample)

    def refusals(self, mention: str, text: str) -> int:
        """Counts the labelled mentions like this one that have no concept. `text` is normalized."""
        if not self._refusals:
            return 0
        return self._refusals[_refusal_key(mention, text)] + self._refusals[_bare_words(mention)]

    @property
    def added(self) -> int:
        """Counts the names that are labelled mentions."""
        return pc.sum(self.names["is_added"]).as_py()

    def normalize(self, text: str) -> str:
        return normalize(text, self.strip_punctuation)

    def concepts_at(self, rows: Sequence[int]) -> list[Concept]:
        return list(map(Concept._make, _rows(self.concepts, rows)))

    def names_at(self, rows: Sequence[int]) -> list[Name]:
        return list(map(Name._make, _rows(self.names.select(Name._fields), rows)))

    def rows_with(self, texts: Iterable[str]) -> dict[str, list[int]]:
        """Returns the rows of `names` for each of the normalized texts that has any."""
        column = self.names["text"]
        is_wanted = pc.is_in(column, pa.array(list(texts), pa.string()))
        rows = np.flatnonzero(is_wanted.to_numpy())
        return _grouped(zip(column.filter(is_wanted).to_pylist(), rows.tolist(), strict=True))

    def concepts_with(self, ids: Sequence[str]) -> list[int]:
        """Returns the rows of `concepts` that have any of the ids, even as an alternative id."""
        rows = (row for id in ids for row in self._by_id.get(id, ()))
        return list(dict.fromkeys([*rows, *self.concepts_once_called(ids)]))

    def concepts_once_called(self, ids: Sequence[str]) -> list[int]:
        """Returns the rows of `concepts` that have any of the ids as an alternative id."""
        return [row for id in ids for row in self._by_alt_id.get(id, ())]

    def plus(self, labelled: Sequence[LabelledText]) -> Self:
        """Adds labelled mentions as names. One that already names its concept is only counted."""
        mentions = [mention for mention in labelled if mention.ids]
        without_concept = [text for text, ids in labelled if not ids]
        spelt = list(map(self.normalize, without_concept))
        refused = pa.table([without_concept, spelt], schema=REFUSED)
        concepts, row_of = self._with_concepts_of(mentions)
        texts = [self.normalize(name) for name, _ in mentions]
        keys = [(row_of[ids], text) for (_, ids), text in zip(mentions, texts, strict=True)]
        uses, counts = Counter(keys), self.names["uses"].to_numpy().copy()
        known = defaultdict[tuple[int, str], list[str]](list)
        rows = list(chain(*self.rows_with(set(texts)).values()))
        for row, equal in zip(rows, self.names_at(rows), strict=True):
            counts[row] += uses[equal.concept, equal.text]
            known[equal.concept, equal.text].append(equal.name)
        added = []
        for (name, _), (concept, text) in zip(mentions, keys, strict=True):
            label, equals = concepts["label"][concept].as_py(), known[concept, text]
            written = (WrittenName(equal, label, self.has_case) for equal in equals)
            # A label may show that this coder's "all" is the leukemia.
            if text and name not in equals and all(case_disagrees(name, x) for x in written):
                equals.append(name)
                new = Name(concept, name, text, uses[concept, text], True)._asdict()
                added.append(new | {"quantities": quantities(text).offered})
        counted = self.names.set_column(NAMES.get_field_index("uses"), "uses", [counts])
        names = pa.concat_tables([counted, pa.Table.from_pylist(added, NAMES)])
        return replace(self, concepts=concepts, names=names.combine_chunks(), refused=refused)

    def _with_concepts_of(
        self, mentions: Sequence[LabelledText]
    ) -> tuple[pa.Table, dict[tuple[str, ...], int]]:
        """Returns the concepts, and the row of each mention's ids among them.

        An id that the dictionary lacks is a new concept, and so are several ids together.
        """
        row_of, new = {}, list[dict[str, object]]()
        for name, ids in mentions:
            if ids in row_of:
                continue
            found = {id: self.concepts_with([id])[:1] for id in ids}
            rows = list(dict.fromkeys(chain(*found.values())))
            lacking = [Concept(id, name, []) for id in ids if not found[id]]
            if len(rows) == 1 and not lacking:
                row_of[ids] = rows[0]
            else:
                row_of[ids] = len(self.concepts) + len(new)
                cells, labels, alt_ids = zip(*self.concepts_at(rows), *lacking, strict=True)
                joined = Concept("|".join(cells), "|".join(labels), list(chain(*alt_ids)))
                new.append(joined._asdict())
        concepts = pa.concat_tables([self.concepts, pa.Table.from_pylist(new, CONCEPTS)])
        return concepts.combine_chunks(), row_of

    @cached_property
    def _refusals(self) -> Counter[object]:
        rows = zip(*self.refused.to_pydict().values(), strict=True)
        return Counter(
            _bare_words(text) if name is None else _refusal_key(name, text) for name, text in rows
        )

    @cached_property
    def _by_id(self) -> dict[str, list[int]]:
        cells = enumerate(self.concepts["concept_id"].to_pylist())
        return _grouped((id, row) for row, cell in cells for id in concept_ids(cell))

    @cached_property
    def _by_alt_id(self) -> dict[str, list[int]]:
        lists = enumerate(self.concepts["alt_ids"].to_pylist())
        cells = ((row, cell) for row, alt_ids in lists for cell in alt_ids)
        return _grouped((id, row) for row, cell in cells for id in concept_ids(cell))


def _with_spelling(names: pa.Table, strip_punctuation: bool) -> pa.Table:
    """Returns a table of `NAMES`, with the columns that follow from the names themselves."""
    parts = [NAMES.empty_table()]
    for batch in names.to_batches(NAMES_AT_ONCE):
        texts = [normalize(name, strip_punctuation) for name in batch["name"].to_pylist()]
        columns = dict(zip(batch.column_names, batch.columns, strict=True))
        columns |= {"text": texts, "quantities": [quantities(text).offered for text in texts]}
        parts.append(pa.table(columns, schema=NAMES))
    return pa.concat_tables(parts).combine_chunks()


def _refusal_key(name: str, text: str) -> tuple[str, bool]:
    """That "all" has no concept says nothing of "ALL"."""
    return text, len(text) <= 3 and text.isalpha() and name.isupper()


def _bare_words(text: str) -> str:
    """Returns what any spelling keeps, by which a mention is known if its own was not stored."""
    return " ".join(re.findall(r"[^\W_]+", text.lower()))


def _grouped(entries: Iterable[tuple[str, T]]) -> dict[str, list[T]]:
    groups = defaultdict(list)
    for key, value in entries:
        groups[key].append(value)
    return dict(groups)


def _rows(table: pa.Table, rows: Sequence[int]) -> Iterable[tuple]:
    return zip(*table.take(pa.array(rows, pa.int64())).to_pydict().values(), strict=True)


def _read_stored(file: Location) -> pa.Table:
    try:
        return file.read_table().combine_chunks()
    except DamageError:
        raise DamageError(file, "Run its finetune again, which mends it.") from None
