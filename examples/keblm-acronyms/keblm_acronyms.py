"""An objective and a source format for keblm-ray."""

from typing import Literal

import pyarrow as pa

from keblm_ray import extend


class Acronyms(extend.PairObjective):
    table = "names"
    metric = "acronym_loss"

    objective: Literal["acronyms"] = "acronyms"
    """A name and its initials are a pair, such as "heart failure" and "hf"."""
    min_words: extend.Count = 2
    """The fewest words that a name must have."""

    def examples(self, partition: extend.Partition) -> extend.Examples:
        rows = partition.tables["names"]
        names = extend.normalize_names(rows["name"]).to_pylist()
        initials = ["".join(word[0] for word in name.split()) for name in names]
        # Pairs that share a concept, or here their initials, are not each other's negatives.
        columns = [names, initials, rows["concept_id"], initials]
        pairs = pa.table(columns, schema=extend.PAIRS)
        pairs = pairs.filter(pa.array([len(x) >= self.min_words for x in initials], pa.bool_()))
        held = self.hold_out(pairs["first_concept"], partition, "concepts")
        return extend.Examples(train=pairs.filter(~held), held_out=pairs.filter(held))


class Glossary(extend.Source):
    tables = ("concepts", "names")
    file_names = (r".*\.txt",)

    format: Literal["glossary"] = "glossary"
    """Each line has one concept's names, as in `heart failure = cardiac insufficiency`."""
    namespace: extend.Name = "glossary"

    def parse(self, input: extend.Input, rows: extend.RawRows) -> None:
        [file] = input
        for line in filter(str.strip, file.lines()):
            preferred, *synonyms = map(str.strip, line.split("="))
            rows.add_text("names", preferred, preferred, extend.PREFERRED)
            for name in synonyms:
                rows.add_text("names", preferred, name, extend.SYNONYM)
