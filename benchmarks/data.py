"""Parsing against pubmed_parser, and how time and memory grow with the input. Prints JSON Lines."""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import scaling
from keblm_ray.sources.pubmed import Pubmed

UPDATE_FILE = "pubmed/pubmed21n1298.xml.gz"
PARTS = ("parse", "descriptions", "abstracts", "umls")
CONCEPTS_FOR_A_MILLION = 52_500
"""Generated concepts that give about a million descriptions, at 32 for each at most."""
FEW = 1000
LONGEST_LABEL = 80
"""pubmed_parser puts the label of a section, which we leave out, on a line of its own."""


def parse(file: Path, repeats: int) -> dict[str, object]:
    import pubmed_parser

    ours, theirs = [], []
    for _ in range(repeats):
        start = time.process_time()
        documents = Pubmed(path=str(file)).read().tables["documents"].to_pydict()
        ours.append(time.process_time() - start)
        start = time.process_time()
        records = list(pubmed_parser.parse_medline_xml(str(file)))
        theirs.append(time.process_time() - start)

    texts = dict(zip(documents["doc_id"], documents["text"], strict=True))
    abstracts = {each["pmid"]: each["abstract"] for each in records if each["abstract"].strip()}
    ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
    return {
        "seconds": round(median(ours), 2),
        "vs_pubmed_parser": round(median(ratios), 2),
        "repeats": [round(ratio, 2) for ratio in ratios],
        "abstracts": len(texts),
        "only_ours": len(texts.keys() - abstracts.keys()),
        "only_theirs": len(abstracts.keys() - texts.keys()),
        "text_lacking": sum(
            not _holds(texts[id], abstracts[id]) for id in texts.keys() & abstracts
        ),
    }


def _holds(text: str, abstract: str) -> bool:
    """Whether all of `abstract` is in `text`, in order. pubmed_parser leaves out nested markup."""
    sections = [line for line in abstract.splitlines() if len(line) > LONGEST_LABEL]
    rest = iter(text)
    return all(character in rest for character in "".join("".join(sections).split()))


def tenfold(stage: str, concepts: int, abstracts: int) -> Iterator[dict[str, Any]]:
    lines: list[dict[str, Any]] = []
    for times in (1, 10):
        sizes = max(FEW, concepts * times), 32, max(FEW, abstracts * times)
        lines.append(scaling.measure([stage], *sizes))
        yield lines[-1]
    small, large = (
        {
            "input_ratio": each["examples"][stage],
            "time_ratio": each["prepare_seconds"] + each["stream_seconds"],
            "memory_ratio": each["peak_memory_mb"],
        }
        for each in lines
    )
    yield {key: round(large[key] / small[key], 2) for key in small}


def lines_of(part: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    if part == "parse":
        yield parse(options.data / UPDATE_FILE, repeats=5)
    elif part == "descriptions":
        yield from tenfold("descriptions", round(CONCEPTS_FOR_A_MILLION * options.scale), 0)
    elif part == "abstracts":
        yield from tenfold("consolidate", 0, round(100_000 * options.scale))
    else:
        stages = ["descriptions", "relations", "synonyms"]
        yield scaling.measure(stages, max(FEW, round(4_000_000 * options.scale)), 9, FEW)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.data", description=__doc__)
    parser.add_argument("--data", type=Path, help=f"a folder with {UPDATE_FILE}, for `parse`")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default all but `umls`")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the generated sizes")
    options = parser.parse_args()
    parts = options.parts or PARTS[options.data is None : -1]
    if "parse" in parts and options.data is None:
        parser.error("`parse` needs --data")
    for part in parts:
        for line in lines_of(part, options):
            print(json.dumps({"part": part} | line), flush=True)


if __name__ == "__main__":
    main()
