"""Invented labelled data about the invented ontology, and a task file for each kind of task."""

import itertools
import json
import random

from keblm_ray.store import Location
from keblm_ray.tasks.grid import load_grid
from tests.ontology import PARTS, QUALITIES, term_id

SPLITS = ("train", "dev", "test")
TASKS = {
    "linking": "format: table\ndictionary: terms.obo\nbatch_size: 32\nepochs: 6\n"
    "pooling: mean\nnegatives: 4",
    "pairs": "format: table\nbatch_size: 16\nepochs: 16",
    "tagging": "format: conll\nbatch_size: 16\nepochs: 5",
}
TERMS = list(itertools.product(range(len(QUALITIES)), range(len(PARTS))))


def linking(terms):
    """The dictionary has every other way to mix the formal and the plain words."""
    rows = [f"{QUALITIES[q][1]} {PARTS[p][0]}\t{term_id(q, p)}" for q, p in terms]
    return ["mention\tconcept_id", *rows]


def pairs(terms):
    rows = [
        f"the {PARTS[p][1]}\tis {QUALITIES[q][1]}\t{('no', 'yes', 'maybe')[q % 3]}"
        for q, p in terms
    ]
    return ["sentence1\tsentence2\tlabel", *rows]


def tagging(terms):
    return [
        f"the\tO\n{PARTS[p][1]}\tB-MicroBatch\nhas\tO\nx{q}\tO\n"
        f"{QUALITIES[q][0]}\tB-Finding\n{PARTS[p][0]}\tI-Finding\n"
        for q, p in terms
    ]


def write_tasks(folder):
    terms = random.Random(0).sample(TERMS, len(TERMS))
    for lines in (linking, pairs, tagging):
        name = lines.__name__
        for split, own in zip(SPLITS, (terms[:96], terms[96:120], terms[120:]), strict=True):
            (folder / f"{name}-{split}.tsv").write_text("\n".join(lines(own)) + "\n")
        splits = "".join(f"{split}: {name}-{split}.tsv\n" for split in SPLITS)
        (folder / f"{name}.yaml").write_text(f"task: {name}\nlr: 5e-3\n{splits}{TASKS[name]}\n")


def load_task(folder, name, *overrides):
    return load_grid(Location.of(folder / f"{name}.yaml"), overrides).task


def read_json(file):
    return json.loads(file.read_text())


def predictions(out, split="test", seed=0):
    lines = (out / f"predictions/seed-{seed}/{split}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def write_ratings(folder):
    """Two terms are the nearer, the more words' meanings they share."""
    rng, rows = random.Random(0), ["text1,text2,rating"]
    for _ in range(200):
        (q, p), (r, s) = ((rng.randrange(3), rng.randrange(3)) for _ in range(2))
        texts = (
            f"{QUALITIES[q][0]} {PARTS[p][0]}",
            f"{QUALITIES[r][1]} {PARTS[s][rng.randrange(2)]}",
        )
        rows.append(f"{texts[0]},{texts[1]},{(q == r) + 1.5 * (p == s)}")
    (folder / "ratings.csv").write_text("\n".join(rows) + "\n")
    (folder / "similarity.yaml").write_text("task: similarity\ntest: ratings.csv\ndev_share: 0.5\n")
