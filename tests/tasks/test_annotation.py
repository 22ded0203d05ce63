"""The task of annotation, against a scorer that knows the concept behind every id."""

import json
import random
from pathlib import Path

import pytest
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from benchmarks.linking.annotation import main as score_output
from keblm_ray.errors import InputError
from keblm_ray.store import Location
from keblm_ray.tasks.evaluator import Evaluator
from keblm_ray.tasks.grid import load_task
from tests.ontology import term_id
from tests.tasks.corpora import read_json

MEDIC = """\
D1|101||breast cancer
D2||ovarian cancer
D3|103||cancer|neoplasm
D4||aplastic anemia
D5||fever
"""
IDS = {"D1": ["D1", "OMIM:101"], "D2": ["MESH:D2"], "D3": ["D3", "103"], "D9": ["D9"]}
"""A corpus may write each concept in these ways. The dictionary lacks D9."""
CELLS = {"D1": "D1|101", "D2": "D2", "D3": "D3|103", "D9": "D9"}
TEXT = "Fever after aspirin. Breast and ovarian cancer, malaise, and breast cancer."
MARKS = [
    ("Fever", "Disease", "D5"),
    ("aspirin", "Chemical", "D77"),
    ("Breast and ovarian cancer", "Disease", "D1|D2"),
    ("malaise", "Disease", "-1"),
    ("breast cancer", "Disease", "OMIM:101"),
]
PLACED = [(TEXT.index(x), TEXT.index(x) + len(x), x, type, id) for x, type, id in MARKS]


def span(start, end, id, type="Disease"):
    return {"start": start, "end": end, "type": type, "concept_id": id}


def as_spans(documents):
    rows = ({"id": f"n{n}", "text": t, "spans": spans} for n, (t, spans) in enumerate(documents))
    return {"a.jsonl": "\n".join(map(json.dumps, rows))}


def evaluator(folder, files, *overrides):
    (folder / "dev").mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / "dev" / name).write_text(content)
    (folder / "medic.txt").write_text(MEDIC)
    (folder / "notes.yaml").write_text("task: annotation\ndev: dev\ndictionary: medic.txt\n")
    task = load_task(Location.of(folder / "notes.yaml"), overrides)
    return Evaluator(task, task.read(), "dev")


def micro_f1(gold, predicted):
    binarize = MultiLabelBinarizer().fit([*gold, *predicted, {"a", "b"}]).transform
    return f1_score(binarize(gold), binarize(predicted), average="micro")


def random_documents(rng):
    """Each of twelve documents maps some of its five words to their concepts."""
    sizes = [0, 1, 1, 1, 2]
    return [
        {word: set(rng.sample(list(IDS), rng.choice(sizes))) for word in rng.sample(range(5), 3)}
        for _ in range(12)
    ]


@pytest.mark.parametrize("seed", range(10))
def test_the_scores_are_those_of_scikit_learn(tmp_path, seed):
    rng = random.Random(seed)
    gold, found = random_documents(rng), random_documents(rng)

    def spans(marks, spell):
        cells = {at: "|".join(map(spell, sorted(ids))) for at, ids in marks.items()}
        return [span(2 * at, 2 * at + 1, cell or None) for at, cell in cells.items()]

    labels = [("a b c d e", spans(marks, lambda id: rng.choice(IDS[id]))) for marks in gold]
    scores = evaluator(tmp_path, as_spans(labels)).score([spans(x, CELLS.get) for x in found])

    judged = [
        {f"{at}" if ids <= right.get(at, set()) else f"wrong {at}" for at, ids in x.items() if ids}
        for x, right in zip(found, gold, strict=True)
    ]
    assert scores == pytest.approx(
        {
            "f1": micro_f1([{f"{at}" for at in x if x[at]} for x in gold], judged),
            "span_f1": micro_f1(*([set(map(str, x)) for x in side] for side in (gold, found))),
            "document_f1": micro_f1(
                *([set().union(*x.values()) for x in s] for s in (gold, found))
            ),
        }
    )


@pytest.mark.parametrize(
    ("gold", "found", "f1"),
    [
        ("D1", ["D1|101"], 1),
        ("101", ["D1|101"], 1),
        ("D1", ["D1|101|D2"], 0),
        ("D1", ["D1|101", "D2"], 0),
        ("D1", ["D1|101", "D1|101"], 1),
        ("D1|D2", ["D2"], 1),
        ("D1+D2", ["D1|101|D2"], 1),
        ("D1|D2", ["D2|D5"], 0),
        ("D2|-1", ["D2"], 1),
        ("D1", [None], 0),
    ],
)
def test_a_further_id_never_makes_a_hit(tmp_path, gold, found, f1):
    task = evaluator(tmp_path, as_spans([("abc", [span(0, 3, gold)])]))
    scores = task.score([[span(0, 3, id) for id in found]])
    assert (scores["f1"], scores["span_f1"]) == (f1, 1)


def test_an_ontologys_alternative_id_is_its_concept(tmp_path):
    (tmp_path / "a.obo").write_text("[Term]\nid: HP:1\nname: wheeze\nalt_id: HP:2\n")
    files = as_spans([("Wheezes, wheeze", [span(0, 7, "HP:2"), span(9, 15, "HP:1")])])
    task = evaluator(tmp_path, files, f"dictionary={tmp_path / 'a.obo'}")
    assert task.evaluate(None) == {"f1": 1, "span_f1": 1, "document_f1": 1}
    assert task.sizes == {"f1": 2, "span_f1": 2, "document_f1": 1}


def in_every_format():
    title, abstract = TEXT.split(" ", 1)
    rows = ["\t".join(map(str, ["1", *mark])) for mark in PLACED]
    yield {"a.txt": "\n".join([f"1|t|{title}", f"1|a|{abstract}", *rows])}
    yield as_spans([(TEXT, [span(start, end, id, type) for start, end, _, type, id in PLACED])])
    lines = [
        f"T{n}\t{type} {start} {end}\t{text}\nN{n}\tReference T{n} {id}"
        for n, (start, end, text, type, id) in enumerate(PLACED)
    ]
    yield {"1.txt": TEXT, "1.ann": "\n".join(lines)}
    marks = [
        {"infons": {"type": type, "identifier": id}, "locations": [{"offset": a, "length": b - a}]}
        for a, b, _, type, id in PLACED
    ]
    passage = {"offset": 0, "text": TEXT, "annotations": marks}
    yield {"a.json": json.dumps({"documents": [{"id": "1", "passages": [passage]}]})}


@pytest.mark.parametrize("files", [*in_every_format()], ids=["pubtator", "spans", "brat", "bioc"])
def test_the_matcher_is_scored_alike_in_every_format(tmp_path, files):
    diseases = evaluator(tmp_path, files, "types=[disease]")
    assert diseases.evaluate(None) == pytest.approx({"f1": 1, "span_f1": 6 / 7, "document_f1": 1})
    assert "4 mentions in 1 documents" in diseases.data.notes[0]
    assert evaluator(tmp_path, files).evaluate(None)["f1"] == pytest.approx(6 / 7)


def test_a_taggers_spans_of_a_type_that_is_left_out_do_not_count(tmp_path):
    task = evaluator(tmp_path, next(in_every_format()), "types=[Disease]")
    found = [span(start, end, id, type) for start, end, _, type, id in PLACED]
    assert task.score([found]) == {"f1": 1, "span_f1": 1, "document_f1": 1}


def test_a_concept_for_a_mention_without_one_is_an_error(tmp_path):
    task = evaluator(tmp_path, as_spans([("a b", [span(0, 1, "D2"), span(2, 3, "-1")])]))
    scores = task.score([[span(0, 1, "D2"), span(2, 3, "D5")]])
    assert scores == pytest.approx({"f1": 2 / 3, "span_f1": 1, "document_f1": 2 / 3})


def test_nested_finds_mentions_within_mentions(tmp_path):
    files = as_spans([("A breast cancer .", [span(1, 16, "D1"), span(9, 15, "D3")])])
    flat, nested = evaluator(tmp_path, files), evaluator(tmp_path, files, "nested=true")
    assert (flat.evaluate(None)["f1"], nested.evaluate(None)["f1"]) == (pytest.approx(2 / 3), 1)
    assert "nested: true" in flat.data.notes[0]
    assert "nested: true" not in nested.data.notes[0]
    assert flat.fingerprint != nested.fingerprint


@pytest.mark.parametrize(
    ("spans", "overrides", "message"),
    [
        ([], [], "dev.path: its documents have no mentions"),
        ([span(0, 5, "X1")], [], "dev: none of its concept ids is in"),
        ([span(0, 5, "D5")], ["types=[Finding]"], "no mention of these. It has disease"),
        ([span(0, 5, "D5")], ["dictionary=gone.obo"], "dictionary: "),
    ],
)
def test_a_task_that_cannot_be_scored_is_refused(tmp_path, spans, overrides, message):
    with pytest.raises(InputError, match=message):
        evaluator(tmp_path, as_spans([("fever", spans)]), *overrides)


def test_evaluate_compare_and_a_recipe_give_the_same_scores(keblm, project):
    documents = [("Fever, or pyrexia", [span(0, 5, "D5"), span(10, 17, "D5")])] * 9
    evaluator(project.folder, as_spans([*documents, ("A neoplasm", [span(2, 10, "D1")])]))
    expected = {"f1": 18 / 29, "span_f1": 20 / 29, "document_f1": 18 / 20}
    printed = json.loads(keblm("evaluate", "notes.yaml", "--model", "backbone").out)["dev"]
    matcher = {f"matcher_{metric}": score for metric, score in expected.items()}
    assert printed == pytest.approx(expected | matcher | {"documents": 10, "mentions": 19})

    project.opened("evaluate=notes.yaml")
    project.finished("evaluate=notes.yaml")
    keblm("run", "recipe.yaml", "evaluate=notes.yaml")
    keblm("compare", "notes.yaml", "--model", str(project.out), "--out", "compared")
    for folder in (project.out / "task-scores", Path("compared")):
        rows = read_json(folder / "comparison.json")["scores"]
        assert {row["metric"]: row["model"] for row in rows} == pytest.approx(expected)
        assert [row["count"] for row in rows] == [19, 19, 10]
    assert (
        "is only scored"
        in keblm("finetune", "notes.yaml", "--model", "backbone", "--out", "tuned", status=2).err
    )


def test_a_tagger_is_scored_on_what_annotate_writes(keblm, monkeypatch, capfd):
    """The tagger finds all four spans. The last is no name, and its concept is in no dictionary."""
    names = ["big kidney", "small heart", "big kidney", "sore small"]
    ids = [term_id(0, 0), term_id(1, 1), term_id(0, 0), "XP:404"]
    documents = [
        (f"the {name} has x{n}", [span(4, 4 + len(name), id)])
        for n, (name, id) in enumerate(zip(names, ids, strict=True))
    ]
    Path("dev.jsonl").write_text(as_spans(documents)["a.jsonl"])
    Path("train.jsonl").write_text(as_spans([(f"{t} .", s) for t, s in documents] * 4)["a.jsonl"])
    Path("notes.yaml").write_text("task: annotation\ndev: dev.jsonl\ndictionary: terms.obo\n")
    keys = "format=spans", "train=train.jsonl", "dev=dev.jsonl", "test=null", "epochs=20"
    keblm("finetune", "tagging.yaml", "--model", "backbone", "--out", "tagger", *keys)

    both = "--model", "backbone", "--tagger", "tagger"
    scores = json.loads(keblm("evaluate", "notes.yaml", *both).out)["dev"]
    assert (scores["span_f1"], scores["f1"]) == (1, 0.75)
    alone = json.loads(keblm("evaluate", "notes.yaml", "--model", "tagger").out)["dev"]
    keblm("compare", "notes.yaml", "--model", "tagger", "--baseline", "backbone", "--out", "both")
    row = read_json(Path("both/comparison.json"))["scores"][1]
    assert (row["model"], row["baseline"]) == (alone["span_f1"], alone["matcher_span_f1"])
    assert alone["matcher_span_f1"] < alone["span_f1"] == 1
    assert "for a task of annotation" in keblm("evaluate", "linking.yaml", *both, status=2).err

    annotated = keblm("annotate", "backbone", "dev.jsonl", *both[2:], "--dictionary", "terms.obo")
    Path("found.jsonl").write_text(annotated.out)
    monkeypatch.setattr("sys.argv", ["annotation", "notes.yaml", "dev", "found.jsonl"])
    score_output()
    assert json.loads(capfd.readouterr().out.splitlines()[0])["f1"] == 75
