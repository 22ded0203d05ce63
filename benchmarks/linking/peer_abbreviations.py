"""Runs scispaCy's detector of abbreviations, in an environment that lacks keblm_ray.

It reads a JSON list of texts, and prints each one's pairs and the seconds of CPU that they took.
"""

import json
import sys
import time


def main() -> None:
    import scispacy.abbreviation  # noqa: F401  The import registers the detector.
    import spacy  # type: ignore[import-not-found]

    pipeline, texts = spacy.blank("en"), json.load(sys.stdin)
    pipeline.add_pipe("abbreviation_detector")
    start = time.process_time()
    pairs = [
        [(short.text, short._.long_form.text) for short in document._.abbreviations]
        for document in pipeline.pipe(texts)
    ]
    print(json.dumps([pairs, time.process_time() - start]))


if __name__ == "__main__":
    main()
