"""From a row of a user's table to the rows of ours."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

from keblm_ray.reading.records import split_items
from keblm_ray.sources.damaged_ids import doubt_replaced
from keblm_ray.sources.relations import WITHOUT_WORDS, is_code
from keblm_ray.sources.table_columns import LAYOUTS, OpenTable
from keblm_ray.sources.tables import PREFERRED, SYNONYM, RawRows

Cells = dict[str, list[str]]
"""The items of each cell, by the file's column."""


@dataclass(frozen=True)
class RowMaker:
    source: OpenTable
    relations: Mapping[str, str]

    def add(self, number: int, cells: Cells, rows: RawRows) -> None:
        add = {"names": self._add_names, "triples": self._add_triples}
        unfilled = []
        for table in self.source.tables:
            id = self._one(number, cells, LAYOUTS[table][0])
            if not (id and self._all(cells, LAYOUTS[table][-1])):
                unfilled.append(table)
            elif table in add:
                add[table](number, id, cells, rows)
            else:
                for text in self._all(cells, "text"):
                    rows.add(table, id, text)
        for table in unfilled:  # Not every concept has a definition, but every row has something.
            drop = rows.tally.suspect if unfilled == self.source.tables else rows.tally.drop
            drop(f"an empty cell in a row of {table}")

    def _add_names(self, number: int, id: str, cells: Cells, rows: RawRows) -> None:
        # With types or synonyms beside it, a row lists a concept under its preferred name.
        is_listed = "types" in self.source.columns or len(self.source.columns["name"]) > 1
        for place, name in enumerate(self._all(cells, "name")):
            rows.add("names", id, name, PREFERRED if is_listed and not place else SYNONYM)
            if "|" in name:
                rows.tally.doubt("name with a bar in it, at which the key split can split it")
            doubt_replaced(id, name, rows.tally)
        for type in split_items(self._all(cells, "types"), "|"):
            rows.add("types", id, type)

    def _add_triples(self, number: int, head: str, cells: Cells, rows: RawRows) -> None:
        stated = self._one(number, cells, "relation")
        for column in self.source.columns["tail_id"]:
            relation = stated if "relation" in self.source.columns else column
            is_bare = is_code(relation) and relation not in self.relations
            for tail in cells[column]:
                if not relation:
                    rows.tally.suspect("an empty cell in a row of triples")
                elif is_bare and self.relations:
                    rows.tally.suspect(WITHOUT_WORDS)
                else:
                    rows.tally.doubt(WITHOUT_WORDS, is_bare)
                    rows.add("triples", head, self.relations.get(relation, relation), tail)

    def _all(self, cells: Cells, ours: str) -> list[str]:
        return list(
            chain.from_iterable(cells[column] for column in self.source.columns.get(ours, ()))
        )

    def _one(self, number: int, cells: Cells, ours: str) -> str:
        first, *others = self._all(cells, ours) or [""]
        if others:
            raise self.source.records.error(
                number, f"{ours} is a list. Give each of its items a row"
            )
        return first
