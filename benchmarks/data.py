"""Times parsing against pubmed_parser, and measures what larger inputs cost. Prints JSON Lines."""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import full_size, scaling, shuffle, traffic
from benchmarks.generate import real_texts
from keblm_ray.sources.pubmed import Pubmed

UPDATE_FILE = "pubmed/pubmed21n1298.xml.gz"
USUAL_PARTS = ("parse", "descriptions", "abstracts")
PARTS = (*USUAL_PARTS, "umls", "requests", "projection", "shuffle", "full")
PARTS_ON_REAL_TEXT = ("parse", "projection", "shuffle")
CONCEPTS_FOR_A_MILLION = 52_500
"""This many generated concepts give about a million descriptions, at up to 32 for each."""
FEW = 1000
LONGEST_LABEL = 80
"""A line up to this long may be a section's label, which pubmed_parser keeps and we leave out."""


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
    abstracts = {
        record["pmid"]: record["abstract"] for record in records if record["abstract"].strip()
    }
    ratios = [
        their_seconds / our_seconds for our_seconds, their_seconds in zip(ours, theirs, strict=True)
    ]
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
    """Returns whether `text` has all of `abstract` in order. pubmed_parser drops nested markup."""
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
            "input_ratio": line["examples"][stage],
            "time_ratio": line["prepare_seconds"] + line["stream_seconds"],
            "memory_ratio": line["peak_memory_mb"],
        }
        for line in lines
    )
    yield {key: round(large[key] / small[key], 2) for key in small}


def lines_of(part: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    if part == "parse":
        yield parse(options.data / UPDATE_FILE, repeats=5)
    elif part == "descriptions":
        yield from tenfold("descriptions", round(CONCEPTS_FOR_A_MILLION * options.scale), 0)
    elif part == "abstracts":
        yield from tenfold("consolidate", 0, round(100_000 * options.scale))
    elif part == "requests":
        yield from traffic.tenfold(options.scale)
    elif part == "projection":
        yield from traffic.projection(real_texts(options.data / UPDATE_FILE), options.scale)
    elif part == "shuffle":
        yield from shuffle.compare(real_texts(options.data / UPDATE_FILE), options.scale)
    elif part == "full":
        yield from full_size.run(options.folder, options.scale)
    else:
        stages = ["descriptions", "relations", "synonyms"]
        yield scaling.measure(stages, max(FEW, round(4_000_000 * options.scale)), 9, FEW)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.data", description=__doc__)
    parser.add_argument("--data", type=Path, help=f"a folder with {UPDATE_FILE}")
    parser.add_argument("--folder", type=Path, help="where `full` keeps its work, to resume")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default the first three")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the generated sizes")
    options = parser.parse_args()
    parts = options.parts or USUAL_PARTS[options.data is None :]
    for part in parts:
        if part in PARTS_ON_REAL_TEXT and options.data is None:
            parser.error(f"`{part}` needs --data")
        if part == "full" and options.folder is None:
            parser.error("`full` needs --folder")
    for part in parts:
        for line in lines_of(part, options):
            print(json.dumps({"part": part} | line), flush=True)


if __name__ == "__main__":
    main()
