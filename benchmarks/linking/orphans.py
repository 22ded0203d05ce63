"""Measures what a fine-tuned linker accepts when a fifth of the concepts are removed.

The mentions of those concepts are orphans, for which no answer is right. The linker is calibrated
on dev in two ways: with all concepts, and with the same ones removed. It prints JSON Lines.
"""

import argparse
import json
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

import keblm_ray
from benchmarks.linking.tasks import read_task
from keblm_ray.inference.model import open_linker
from keblm_ray.linking.calibration import calibrate_on_dev
from keblm_ray.linking.linker import Linker, MentionPart
from keblm_ray.tasks.linking_data import Query


def link_without(
    is_gone: NDArray[np.bool_], linker: Linker, queries: list[Query]
) -> tuple[list[list[MentionPart]], list[list[bool]]]:
    """Links each mention whole, without the removed concepts, and says which links are right."""
    hidden = np.flatnonzero(is_gone[linker.dictionary.names["concept"]]).tolist()
    found = list(zip(queries, linker.match([q.text for q in queries], 2, hidden), strict=True))
    right = [[bool(matches) and q.is_right(matches[0].concept.concept_id)] for q, matches in found]
    return [[MentionPart(q.text, matches)] for q, matches in found], right


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linking.orphans", description=__doc__)
    parser.add_argument("model", help="the --out of a finetune")
    parser.add_argument("task", help="its task in jobs/tasks/small, such as askapatient")
    parser.add_argument("--draws", type=int, default=10)
    options, rng, rows = parser.parse_args(), np.random.default_rng(0), defaultdict(list)
    _, corpus = read_task(options.task)
    with open_linker(keblm_ray.load(options.model), None, None) as opened:
        linker, queries = opened.linker, corpus.splits["test"]
        dev = Linker(corpus.dictionaries["dev"], linker.encoder, linker.settings)
        size = len(linker.dictionary.concepts)
        gold_rows = [linker.dictionary.concepts_with(query.concepts) for query in queries]
        for _ in range(options.draws):
            is_gone = rng.permutation(size) < size // 5
            found, right = link_without(is_gone, linker, queries)
            again = calibrate_on_dev(dev, *link_without(is_gone, dev, corpus.splits["dev"]))
            for name, calibration in (("no orphans", opened.calibration), ("orphans", again)):
                least = calibration.threshold(0.95)
                for parts, [is_right], gold in zip(found, right, gold_rows, strict=True):
                    is_near = any(match.cosine > 0.8 for match in parts[0].matches[:1])
                    is_accepted = calibration.confidence(parts) >= least
                    rows[name].append((is_gone[gold].all(), is_accepted, is_right, is_near))
    for name, outcomes in rows.items():
        orphan, accepted, correct, near = np.array(outcomes).T
        shares = {
            "orphans_over_0.8": near[orphan],
            "orphans_accepted": accepted[orphan],
            "coverage": accepted,
            "precision": correct[accepted],
        }
        percent = {key: round(100 * share.mean(), 1) for key, share in shares.items()}
        print(json.dumps({"dev_has": name, "orphans": int(orphan.sum()), **percent}))


if __name__ == "__main__":
    main()
