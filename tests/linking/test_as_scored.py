"""`keblm link RUN` gives the score that `finetune` reported. These tests do their own counting."""

import csv
import io
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

import keblm_ray
from tests.ontology import term_id
from tests.tasks.corpora import predictions, read_json, write_tasks

KIDNEY, HEART = term_id(0, 0), term_id(1, 1)
TERMS = f"""
[Term]\nid: H:1\nname: her2+ skin\n
[Term]\nid: H:2\nname: her2- skin\nalt_id: H:99\n
[Term]\nid: T:1\nname: twin\n
[Term]\nid: T:2\nname: Twin\n
[Term]\nid: B:1\nname: one|two\n
[Term]\nid: U:1\nname: 肾\n
[Term]\nid: L:1\nname: {"rib " * 30}one\n
[Term]\nid: L:2\nname: {"rib " * 30}two
"""
TRAIN = [("secret slang", KIDNEY), ("own word", "NEW:1"), *[("twin", "T:2")] * 2, ("twin", "T:1")]
RIGHT = [
    *[("Secret slang!", KIDNEY), ("own word", "NEW:1"), ("said on dev", HEART), ("twin", "T:2")],
    *[("HER2+ skin", "H:1"), ("HER2− skin", "H:99"), ("肾", "U:1"), (f"{'rib ' * 30}two", "L:2")],
    *[
        ("one|two", "B:1"),
        ("big kidney | small heart|", f"{KIDNEY}|{HEART}"),
        ("small heart", f"T:1,{HEART}"),
    ],
]
WRONG = [("twin", "T:1"), ("肝", "U:1"), ("big kidney|twin", f"{KIDNEY}|{HEART}"), ("?", "NEW:2")]


def append(file, rows):
    with Path(file).open("a") as out:
        out.writelines(f"{mention}\t{id}\n" for mention, id in rows)


def finetune(keblm, *overrides, task="linking.yaml"):
    return keblm("finetune", task, "--model", "backbone", "--out", "out", "epochs=2", *overrides)


def lines(printed):
    return [json.loads(line) for line in printed.out.splitlines()]


@pytest.fixture
def rows(keblm):
    """Those of the test split, whose last are the hard cases."""
    write_tasks(Path())
    Path("terms.obo").write_text(Path("terms.obo").read_text() + TERMS)
    append("linking-train.tsv", TRAIN)
    append("linking-dev.tsv", [("said on dev", HEART), ("x y z", "")])
    append("linking-test.tsv", RIGHT + WRONG)
    return [line.split("\t") for line in Path("linking-test.tsv").read_text().splitlines()[1:]]


def is_right(candidates, gold):
    gold = set(gold.replace("H:99", "H:2").replace(",", "|").split("|"))
    parts = list(zip(*(each["concept_id"].split("|") for each in candidates), strict=True))
    return bool(parts) and all(gold.intersection(part) for part in parts)


@pytest.mark.parametrize(
    "settings", [[], ["precision=bf16", "strip_punctuation=false", "max_length=9"]]
)
def test_a_table_tasks_scores_are_reproduced(keblm, rows, settings):
    finetune(keblm, "add_mentions=true", "epochs=6", *settings)
    for file in (*Path().glob("linking*"), Path("terms.obo")):
        file.unlink()
    scores = read_json(Path("out/scores.json"))["test"]
    found = lines(keblm("link", "out", "--decide", *(mention for mention, _ in rows)))
    top1, top5 = (
        [
            is_right(each["candidates"][:top], gold)
            for each, (_, gold) in zip(found, rows, strict=True)
        ]
        for top in (1, 5)
    )
    assert (scores["top1"], scores["top5"]) == (sum(top1) / len(rows), sum(top5) / len(rows))
    if not settings:
        assert top1[24:] == [True] * len(RIGHT) + [False] * len(WRONG)
    accepted = [x for x, each in zip(top1, found, strict=True) if each["decision"] == "accept"]
    [row] = [each for each in scores["coverage"] if each["accept_at"] == 0.95]
    assert row["coverage"] == len(accepted) / len(rows)

    python = keblm_ray.load("out/model").decide([mention for mention, _ in rows], accept_at=0.8)
    accepted = [x for x, each in zip(top1, python, strict=True) if each.decision == "accept"]
    shares = {"coverage": len(accepted) / len(rows), "precision": sum(accepted) / len(accepted)}
    assert scores["coverage"][0] == {"accept_at": 0.8, **shares}
    with Path("in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["term", "gold"], *rows])
    out, _ = keblm("link", "out", "--csv", "in.csv", "--column", "term")
    first = [each.candidates[0].concept_id if each.candidates else "" for each in python]
    assert [row["term_concept_id"] for row in csv.DictReader(io.StringIO(out))] == first


def test_a_plain_model_links_as_it_was_evaluated(keblm, rows):
    scores = json.loads(
        keblm("evaluate", "linking.yaml", "--model", "backbone", "pooling=null").out
    )
    model, right = keblm_ray.load("backbone"), []
    for mention, gold in rows:
        parts = mention.strip("|").split("|") if "kidney" in mention else [mention]
        found = model.link(parts, "terms.obo", top=1)
        right.append(all(is_right(list(map(vars, own)), gold) for own in found))
    assert scores["test"]["top1"] == sum(right) / len(rows)


def test_unseen_mentions_and_the_baseline(keblm):
    names = {"A1": "big kidney", "B2": "small heart", "C3": "sore liver"}
    unseen = {"big kidneys": "A1", "heart, small": "B2", "sore kidney": "B2"}
    rows = [*unseen.items(), ("Big  kidneys", "A1"), ("Big kidney.", "A1"), ("sore liver", "C3")]
    append("d.tsv", [("concept_id", "name"), *names.items()])
    append("t.tsv", [("mention", "concept_id"), *rows])
    Path("t.yaml").write_text("{task: linking, format: table, test: t.tsv, dictionary: d.tsv}")
    printed = keblm("evaluate", "t.yaml", "--model", "backbone")
    scores = json.loads(printed.out)["test"]
    assert "too few synonyms" in printed.err

    found = keblm_ray.load("backbone").link(unseen, "d.tsv")
    right = [own[0].concept_id == id for own, id in zip(found, unseen.values(), strict=True)]
    assert (scores["unseen_count"], scores["unseen_top1"]) == (3, sum(right) / 3)
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3)).fit(names.values())
    cosines = vectorizer.transform([x for x, _ in rows]) @ vectorizer.transform(names.values()).T
    right = [[*names][own.argmax()] == id for own, (_, id) in zip(cosines, rows, strict=True)]
    assert (scores["tfidf_top1"], scores["tfidf_unseen_top1"]) == (
        sum(right) / 6,
        sum(right[:3]) / 3,
    )


def test_the_mentions_are_kept_beside_the_model_and_nowhere_else(keblm, rows, tmp_path):
    finetune(keblm, "add_mentions=true")
    assert "calibrated on 26 dev mentions" in keblm("link", "out", "--decide", "a").err
    keblm("report", "out")
    files = [
        *Path("out/model").rglob("*"),
        *(tmp_path / "cache").rglob("*"),
        *Path("out").glob("*"),
    ]
    assert not [
        x for x in files if x.is_file() and (b"secret" in x.read_bytes() or x.suffix == ".parquet")
    ]

    shutil.copytree("out/model", "shared/model")
    assert "has kept none, so give one" in keblm("link", "shared/model", "a", status=2).err
    assert "is not beside it" in keblm("link", "shared", "--dictionary", "terms.obo", "a").err
    pq.write_table(pq.read_table("out/linker/names.parquet")[1:], "out/linker/names.parquet")
    assert "names.parquet is missing or damaged" in keblm("link", "out", "a", status=2).err
    Path("out/linker/names.parquet").write_bytes(b"")
    assert "names.parquet is missing or damaged" in keblm("link", "out", "a", status=2).err
    finetune(keblm, "add_mentions=true")
    assert (
        lines(keblm("link", "out", "secret slang"))[0]["candidates"][0]["label"] == "Enlarged renal"
    )

    loaded = keblm_ray.load("out")
    loaded.link([], "terms.obo")
    finetune(keblm, "epochs=1", task="pairs.yaml")
    assert not list(Path("out/linker").iterdir())
    with pytest.raises(keblm_ray.InputError, match="has changed since it was loaded"):
        loaded.link(["a"])


@pytest.mark.parametrize("adds", [True, False])
def test_another_dictionary_is_told_what_the_score_assumed(keblm, rows, adds):
    finetune(keblm, f"add_mentions={adds}")
    top1 = read_json(Path("out/scores.json"))["test"]["top1"]
    _, err = keblm("link", "out", "--dictionary", "terms.obo", "--decide", "a")
    assumed = f"test top1 of {top1:.1%} assumed the 452 names of terms.obo and 123 mentions"
    assert (assumed in err, "own synonyms" in err, "26 dev mentions" in err) == (
        adds,
        adds,
        not adds,
    )
    assert "scored with mean pooling" in keblm("link", "out", "--pooling", "first", "a").err


def test_a_text_that_was_labelled_as_no_concept_is_not_accepted(keblm, rows):
    append("linking-train.tsv", [("Weak hearts", ""), ("small heart", "-"), ("small heart", HEART)])
    finetune(keblm, "add_mentions=true", "epochs=0")
    refused, disputed, equal = keblm_ray.load("out").decide(
        ["weak hearts", "small heart", "big eye"]
    )
    assert equal.confidence > 0.8  # Though no dev mention equals a name.
    assert (refused.confidence, refused.decision) == (0, "none")
    assert (disputed.confidence, disputed.decision) == (0.5, "review")


def test_dev_is_calibrated_without_its_own_mentions(keblm, rows):
    finetune(keblm, "add_mentions=true")
    [[said]] = [x["predicted"] for x in predictions(Path("out"), "dev") if "said" in str(x)]
    assert said["candidates"][0]["score"] < 0.9999
    [link] = keblm_ray.load("out").decide(["said on dev"])
    assert said["confidence"] < 0.9 < link.confidence


def test_a_pubtator_task_says_what_it_used_and_agrees_on_its_parts(keblm):
    for pmid, split in enumerate(("train", "dev", "test"), start=1):
        text = f"{split} big kidney (BK). BK, big and small heart, sore or white hepatic."
        mentions = [("BK,", KIDNEY, ""), ("big and small heart", f"{term_id(0, 1)}|{HEART}", "")]
        mentions += [
            ("sore or white hepatic", f"{term_id(3, 2)}|{term_id(6, 2)}", "sore liver|white eyes")
        ]
        rows = []
        for found, id, parts in mentions:
            start, said = text.index(found), found.rstrip(",")
            rows.append(f"{pmid}\t{start}\t{start + len(said)}\t{said}\tD\t{id}\t{parts}")
        head = [f"{pmid}|t|{split}", f"{pmid}|a|{text.partition(' ')[2]}"]
        Path(f"{split}.txt").write_text("\n".join(head + rows))
    splits = "train: train.txt, dev: dev.txt, test: test.txt"
    Path("t.yaml").write_text(
        f"{{task: linking, format: pubtator, {splits}, dictionary: terms.obo}}"
    )
    finetune(keblm, task="t.yaml")

    printed = keblm("link", "out", "big kidney", "big and small heart", "sore liver|white eyes")
    assert "also used each mention's abstract" in printed.err
    for found, scored in zip(lines(printed), predictions(Path("out")), strict=True):
        ids = "|".join(part["candidates"][0]["concept_id"] for part in scored["predicted"])
        assert found["candidates"][0]["concept_id"] == ids
    assert lines(printed)[1]["candidates"][0]["concept_id"] == f"{term_id(0, 1)}|{HEART}"


def test_the_report_shows_errors_only_on_request(keblm, rows):
    hostile = "<img src=x onerror=alert(1)>"
    append("linking-dev.tsv", [(hostile, "T:1")])
    out, _ = finetune(keblm, "lr=[1e-3, 5e-3]", "workers=1")
    scores = read_json(Path("out/scores.json"))["test"]
    keblm("report", "out")
    page = Path("out/report.html").read_text()
    for shown in (f"{100 * scores[x]:.1f}" for x in ("top1", "tfidf_top1", "unseen_top1")):
        assert shown in page
        assert shown in out
    assert "accepted on test" in page
    assert "onerror" not in page

    keblm("report", "out", "--errors", "99", "--out", "errors.html")
    page = Path("errors.html").read_text()
    wrong = round(26 * (1 - read_json(Path("out/scores.json"))["dev"]["top1"]))
    assert f"{wrong} of the {wrong} distinct errors" in page
    assert "&lt;img src=x onerror=alert(1)&gt;" in page
    assert "twin (T:1)" in page
    Path("out/predictions/seed-0/dev.jsonl").write_text("{")
    assert "damaged" in keblm("report", "out", "--errors", "1", status=2).err
    finetune(keblm, task="pairs.yaml")
    assert not Path("out/report.html").exists()
    keblm("report", "out")
    assert "for linking" in keblm("report", "out", "--errors", "1", status=2).err
    Path("out/results.json").unlink()
    assert "has not finished" in keblm("report", "out", status=2).err
