"""What a linking split is known by, in the names of trials and in a baseline's results.

This must give, for the same files, the very value that the first release gave. Otherwise stored
fine-tunings would be trained again. So it reads texts and ids as that release did, faults and all,
and nothing else may use it.
"""

import re
import string
from collections.abc import Iterator, Sequence

from keblm_ray.linking.dictionary import Dictionary

_PUNCTUATION = str.maketrans(dict.fromkeys(string.punctuation, " "))

Row = tuple[str, str, Sequence[str], str]
"""A mention's id, its document, its parts, and its concept ids as its file has them."""


def identity(
    mentions: Sequence[Row], earlier: Sequence[Row], dictionary: Dictionary, is_ctd: bool
) -> object:
    """`earlier` are the mentions that were added to the dictionary."""
    strips = dictionary.strip_punctuation
    ids = dictionary.concepts["concept_id"].to_pylist()
    if is_ctd:
        others = dictionary.concepts["alt_ids"].to_pylist()
        ids = ["|".join([id, *own]) for id, own in zip(ids, others, strict=True)]
    given = dictionary.names[: len(dictionary.names) - dictionary.added].to_pydict()
    pairs = zip(given["name"], given["concept"], strict=True)
    rows = [(_text(name, strips), ids[concept]) for name, concept in pairs]

    known = {text for text, _ in rows}
    for mention in _mentions(earlier, strips):
        parts, own = mention["parts"], mention["concepts"]
        cells = own if len(own) == len(parts) else ["|".join(own)] * len(parts)
        rows += [row for row in zip(parts, cells, strict=True) if row[0] not in known]
    names, concepts = zip(*dict.fromkeys(rows), strict=True)
    return list(_mentions(mentions, strips)), names, concepts


def _mentions(rows: Sequence[Row], strips: bool) -> Iterator[dict[str, Sequence[str]]]:
    for id, document, parts, cell in rows:
        ids = (re.sub(r"(?i)^(MESH|OMIM):\s*", "", x.strip()) for x in re.split(r"[|+]", cell))
        if concepts := [each for each in ids if each not in ("", "-1")]:
            texts = [_text(part, strips) for part in parts]
            yield {"id": id, "document": document, "parts": texts, "concepts": concepts}


def _text(text: str, strips: bool) -> str:
    bare = text.translate(_PUNCTUATION) if strips else text
    return " ".join((bare.strip() or text).lower().split())
