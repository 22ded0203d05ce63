"""Scores a tagger on a PubTator file as it is, and with its lines wrapped in several ways.

python -m benchmarks.wrapping runs/tagger data/bc5cdr/CDR_DevelopmentSet.PubTator.txt.gz
"""

import argparse
import re
import textwrap
from collections.abc import Callable
from itertools import accumulate

import keblm_ray
from keblm_ray.tasks.formats import SplitFiles
from keblm_ray.tasks.formats.documents import read_pubtator


def typeset(text: str, width: int = 70) -> str:
    """Wraps a text, and divides a long word in the middle if only its first half fits."""
    lines = [""]
    for word in text.split():
        room, half = width - len(lines[-1]), len(word) // 2
        if len(word) <= room:
            lines[-1] += f"{word} "
        elif re.fullmatch("[A-Za-z][a-z]{7,}", word) and half < room:
            lines[-1] += f"{word[:half]}-"
            lines.append(f"{word[half:]} ")
        else:
            lines.append(f"{word} ")
    return "\n".join(lines)


def wrapped(width: int, gap: str, **options: bool) -> Callable[[str], str]:
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    vars(wrapper).update(options)
    return lambda text: gap.join(wrapper.wrap(text))


LAYOUTS = {
    "one line": str,
    "70 columns": wrapped(70, "\n"),
    "CRLF, trailing spaces, indented": wrapped(70, "  \r\n    "),
    "also after hyphens": wrapped(70, "\n", break_on_hyphens=True),
    "40 columns": wrapped(40, "\n"),
    "words divided": typeset,
}


def places(text: str) -> list[int]:
    """Counts the characters before each offset that no layout adds or removes."""
    return list(accumulate((not (c.isspace() or c == "-") for c in text), initial=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tagger")
    parser.add_argument("pubtator")
    options = parser.parse_args()
    tagger = keblm_ray.load(options.tagger)
    documents = list(read_pubtator(SplitFiles(options.pubtator)))
    gold = set()
    for document in documents:
        at, spans = places(document.text), (mention.span for mention in document.annotations)
        gold |= {(document.id, at[start], at[end], type) for start, end, type in spans}
    for name, layout in LAYOUTS.items():
        texts, found = [layout(document.text) for document in documents], set()
        for document, text, marked in zip(documents, texts, tagger.predict(texts), strict=True):
            at = places(text)
            found |= {(document.id, at[span.start], at[span.end], span.type) for span in marked}
        print(f"{name}: F1 {200 * len(gold & found) / (len(gold) + len(found)):.2f}", flush=True)


if __name__ == "__main__":
    main()
