"""Writes files of invented words, of any size, in the formats of UMLS and PubMed.

python -m benchmarks.generate umls FOLDER CONCEPTS
python -m benchmarks.generate pubmed FOLDER ABSTRACTS
"""

import gzip
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keblm_ray.model.batch import Integers, offsets_of, places_in
from keblm_ray.sources.pubmed import Pubmed

COMMON = "the of and in to a with for was were is that by on as from patients cells study results"
STEMS = "cardio neuro hepa renal gastro cyto myo osteo derma lymph micro poly hyper anti gene acid"
ENDINGS = "s al ic ine osis itis oma ase ation ology"
RELATIONS = ["isa", "inverse_isa", "may_treat", "has_finding_site", "part_of", "", "", ""]
TYPES = ["Disease or Syndrome", "Organic Chemical", "Finding", "Gene or Genome", "Eukaryote"]
CONCEPTS_AT_ONCE = 50_000
ABSTRACTS_IN_A_FILE = 25_000

Texts = Callable[[Integers, np.random.Generator], pa.Array]
"""Such a function takes an array of lengths in words, and returns a text for each."""


def real_texts(pubmed: Path) -> Texts:
    """Returns a function that draws runs of words from the abstracts of a PubMed file.

    Invented words compress far better than real ones.
    """
    abstracts = Pubmed(path=str(pubmed)).read().tables["documents"]["text"].combine_chunks()
    plain = pc.replace_substring_regex(abstracts, "[<>&|]", "")
    words = pc.list_flatten(pc.utf8_split_whitespace(plain))

    def texts(lengths: Integers, rng: np.random.Generator) -> pa.Array:
        places = rng.integers(len(words), size=len(lengths)).repeat(lengths) + places_in(lengths)
        return _joined(words.take(places % len(words)), lengths)

    return texts


def write_umls(folder: Path, concepts: int, texts_of: Texts | None = None) -> None:
    """Writes RRF files sorted by concept, with 3.75 English names and 7 relations on average."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, texts_of = np.random.default_rng(0), texts_of or _texts
    files = {kind: (folder / f"MR{kind}.RRF").open("wb") for kind in ("CONSO", "DEF", "REL", "STY")}
    for start in range(0, concepts, CONCEPTS_AT_ONCE):
        numbers = np.arange(start, min(concepts, start + CONCEPTS_AT_ONCE))
        counts = rng.geometric(1 / 4.7, len(numbers))
        ids, is_first = _ids(numbers.repeat(counts)), places_in(counts) == 0
        language = np.where(is_first | (rng.random(len(ids)) < 0.74), "ENG", "SPA")
        atoms = pc.binary_join_element_wise(ids, pa.array(places_in(counts)).cast("str"), "-")
        names = texts_of(rng.integers(1, 7, len(ids)), rng)
        status = np.where(is_first, "P", "S")
        _write(files["CONSO"], ids, "|", language, "|", status, "|L0000001|PF|S0000001|Y|", atoms,
               "||M0000001|D000001|MSH|ET|D000001|", names, "|0|N|256|\n")  # fmt: skip

        ids = _ids(numbers[rng.random(len(numbers)) < 0.1])
        texts = texts_of(rng.integers(8, 60, len(ids)), rng)
        _write(files["DEF"], ids, "|", ids, "-0|AT00000001||MSH|<p>", texts, "</p>|N||\n")
        types = rng.choice(TYPES, len(numbers))
        _write(files["STY"], _ids(numbers), "|T047|B2.2|", types, "|AT01|256|\n")

        # The first concept of a row is the triple's tail. A few heads have very many tails.
        ids = _ids(numbers.repeat(rng.geometric(1 / 7, len(numbers))))
        heads = _ids((concepts * rng.random(len(ids)) ** 2).astype(int))
        relations = rng.choice(RELATIONS, len(ids))
        _write(files["REL"], ids, "|A0000001|AUI|RO|", heads, "|A0000002|AUI|", relations,
               "|R000000001||MSH|MSH|||N||\n")  # fmt: skip
    for file in files.values():
        file.close()


def write_names(file: Path, names: int) -> list[str]:
    """Writes a dictionary with four names for each concept, and returns the first 1,000 names."""
    rng = np.random.default_rng(0)
    texts = _texts(rng.integers(3, 6, names), rng)
    with file.open("wb") as stream:
        _write(stream, _ids(np.arange(names) // 4), "\t", texts, "\n")
    return texts[:1000].to_pylist()


def write_pubmed(
    folder: Path, abstracts: int, texts_of: Texts | None = None, in_a_file: int | None = None
) -> None:
    """Writes abstracts in the order of their PMIDs, with far less markup than real ones have."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, texts_of = np.random.default_rng(0), texts_of or _texts
    in_a_file = in_a_file or ABSTRACTS_IN_A_FILE
    author = "<Author><LastName>Name</LastName><Initials>N</Initials></Author>"
    for number, start in enumerate(range(0, abstracts, in_a_file), start=1):
        count = min(in_a_file, abstracts - start)
        title, first, second = (texts_of(rng.integers(8, n, count), rng) for n in (20, 160, 160))
        with gzip.open(folder / f"pubmed00n{number:04}.xml.gz", "wb", compresslevel=1) as file:
            file.write(b'<?xml version="1.0" encoding="utf-8"?>\n<PubmedArticleSet>\n')
            _write(
                file,
                '<PubmedArticle><MedlineCitation><PMID Version="1">',
                np.arange(start + 1, start + count + 1).astype(str),
                "</PMID><Article><ArticleTitle>", title,
                '.</ArticleTitle><Abstract><AbstractText Label="METHODS">', first,
                '.</AbstractText><AbstractText Label="RESULTS">', second,
                f" <i>in vitro</i>.</AbstractText></Abstract><AuthorList>{author * 4}</AuthorList>"
                "</Article></MedlineCitation><PubmedData/></PubmedArticle>\n",
            )  # fmt: skip
            file.write(b"</PubmedArticleSet>\n")


WRITERS: dict[str, Callable[[Path, int], None]] = {"umls": write_umls, "pubmed": write_pubmed}


@cache
def _vocabulary() -> pa.Array:
    """Returns a million invented words, the shortest first."""
    stems, endings = STEMS.split(), ENDINGS.split()
    words = [stem + ending for ending in ["", *endings] for stem in stems]
    words += [stem + word for word in words for stem in stems]
    return pa.array([*COMMON.split(), *words, *(f"{w}{n}" for n in range(333) for w in words)])


def _texts(lengths: Integers, rng: np.random.Generator) -> pa.Array:
    """Returns texts whose words follow Zipf's law, so new ones keep appearing as in real text."""
    ranks = (rng.random(lengths.sum()) ** -4).clip(max=1e15).astype(np.int64) - 1
    return _joined(_vocabulary().take(ranks % len(_vocabulary())), lengths)


def _joined(words: pa.Array, lengths: Integers) -> pa.Array:
    return pc.binary_join(pa.ListArray.from_arrays(offsets_of(lengths), words), " ")


def _ids(numbers: Integers) -> pa.Array:
    return pc.binary_join_element_wise("C", pc.utf8_lpad(pa.array(numbers).cast("str"), 7, "0"), "")


def _write(file: BinaryIO | gzip.GzipFile, *pieces: str | np.ndarray | pa.Array) -> None:
    columns = (
        pa.array(piece, pa.string()) if isinstance(piece, np.ndarray) else piece for piece in pieces
    )
    file.write("".join(pc.binary_join_element_wise(*columns, "").to_pylist()).encode())


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in WRITERS or not sys.argv[3].isdecimal():
        sys.exit(__doc__)
    WRITERS[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]))
