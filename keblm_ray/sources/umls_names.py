"""UMLS as a dictionary: its names alone, under its own ids or those of its vocabularies."""

from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from keblm_ray.sources.base import Input
from keblm_ray.sources.tables import ALTERNATIVE, RAW, RawRows, Tables, first_of_each, strings
from keblm_ray.sources.tally import Tally
from keblm_ray.sources.umls import Umls


class UmlsNames(Umls):
    tables = (*Umls.tables, "xrefs")
    raw = Umls.raw | {"codes": strings("code", "vocabulary", "cui")}

    ids: Literal["cui", "code"] = "cui"
    """`code` is each vocabulary's own id, such as SNOMED CT's."""

    def inputs(self) -> list[Input]:
        return [parts for parts in super().inputs() if parts[0].is_named("(MR|RXN)CONSO.*")]

    def settle(self, raw: Tables, tally: Tally) -> Tables:
        """A code that two vocabularies use for different things gets their names in front."""
        if self.ids == "code":
            codes = raw["codes"]  # Row for row with the names.
            is_shared = pc.is_in(codes["code"], _ambiguous(codes))
            prefixed = pc.binary_join_element_wise(codes["vocabulary"], codes["code"], ":")
            ids = pc.if_else(is_shared, prefixed, codes["code"])
            bare = pa.table(
                [ids, pa.repeat(ALTERNATIVE, len(ids)), codes["code"]], schema=RAW["xrefs"]
            )
            xrefs = first_of_each(bare.filter(is_shared), ["concept_id"])
            raw = raw | {"names": raw["names"].set_column(0, "concept_id", ids), "xrefs": xrefs}
        return super().settle(raw, tally)

    def _add_names(self, names: pa.Table, rows: RawRows) -> None:
        if self.ids == "cui":
            return super()._add_names(names, rows)
        has_code = pc.invert(pc.is_in(names["CODE"], pa.array(["NOCODE", ""])))
        names = rows.tally.keep(names, has_code, "name without a code")
        rows.add_columns("names", names["CODE"], names["name"], names["rank"])
        return rows.add_columns("codes", names["CODE"], names["SAB"], names["CUI"])


def _ambiguous(codes: pa.Table) -> pa.ChunkedArray:
    """Those for which no one concept is in all the vocabularies that have the code."""
    count = [("vocabulary", "count_distinct")]
    in_all = codes.group_by("code").aggregate(count)
    in_one = codes.group_by(["code", "cui"]).aggregate(count).drop_columns("cui")
    return in_all.join(in_one, in_all.column_names, join_type="left anti")["code"]
