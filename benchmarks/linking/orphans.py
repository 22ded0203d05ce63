"""What a fine-tuned linker accepts when a fifth of the concepts are gone. Prints JSON Lines.

Its calibration stays as it is. So this is what happens to mentions of concepts that a dictionary
lacks, if dev had no such mentions.
"""

import argparse
import json

import numpy as np

import keblm_ray
from benchmarks.linking.tasks import read_task
from keblm_ray.inference.model import linking
from keblm_ray.linking.candidate import ACCEPT_AT
from keblm_ray.linking.linker import Part


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linking.orphans", description=__doc__)
    parser.add_argument("model", help="the --out of a finetune")
    parser.add_argument("task", help="its task in jobs/tasks/small, such as askapatient")
    parser.add_argument("--draws", type=int, default=10)
    options, rng, orphans = parser.parse_args(), np.random.default_rng(0), []
    queries = read_task(options.task)[1].splits["test"]
    with linking(keblm_ray.load(options.model), None, None, ACCEPT_AT) as opened:
        dictionary, threshold = opened.linker.dictionary, opened.calibration.threshold(ACCEPT_AT)
        for _ in range(options.draws):
            is_gone = rng.permutation(len(dictionary.concepts)) < len(dictionary.concepts) // 5
            hidden = np.flatnonzero(is_gone[dictionary.names["concept"]]).tolist()
            texts = [q.text for q in queries if is_gone[dictionary.concepts_with(q.concepts)].all()]
            for text, matches in zip(texts, opened.linker.match(texts, 2, hidden), strict=True):
                orphans.append(opened.decided([Part(text, matches)], 1, threshold))
    shares = {
        **{name: [x.decision == name for x in orphans] for name in ("accept", "review", "none")},
        "cosine_over_0.8": [any(c.score > 0.8 for c in each.candidates) for each in orphans],
    }
    percent = {name: round(100 * float(np.mean(own)), 1) for name, own in shares.items()}
    print(json.dumps({"orphans": len(orphans), **percent}))


if __name__ == "__main__":
    main()
