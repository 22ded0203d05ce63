import json

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors
from transformers import AutoModel, AutoTokenizer

from benchmarks.generate import write_umls
from keblm_ray.linking.ids import concept_ids
from keblm_ray.linking.normalization import split_composite
from keblm_ray.tasks.base import TaskData
from keblm_ray.tasks.linking import Linking
from keblm_ray.tasks.linking_data import Query
from tests.tasks.corpora import load_task, predictions


@pytest.mark.parametrize("pooling", ["first", "mean"])
def test_candidates_are_the_nearest_names_by_stock_vectors(keblm, project, pooling):
    settings = ["linking.yaml", "epochs=0", f"pooling={pooling}", "ngram_weight=0"]
    keblm("finetune", *settings, "--model", "backbone", "--out", "out")
    model = AutoModel.from_pretrained("backbone")
    tokenizer = AutoTokenizer.from_pretrained("backbone")

    @torch.no_grad()
    def embed(text):
        hidden = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]
        return (hidden[0] if pooling == "first" else hidden.mean(0)).numpy()

    rows = load_task(project.folder, "linking").read().dictionaries["test"].names.to_pylist()
    index = NearestNeighbors(metric="cosine").fit([embed(row["text"]) for row in rows])
    for [part] in (each["predicted"] for each in predictions(project.folder / "out")):
        [distances], [places] = index.kneighbors([embed(part["text"])], 20)
        best = {}
        for place, distance in zip(places, distances, strict=True):
            best.setdefault(rows[place]["concept"], 1 - distance)
        scores = [each["score"] for each in part["candidates"]]
        assert scores == pytest.approx([*best.values()][:5], abs=1e-5)
        assert part["candidates"][0]["name"] == rows[places[0]]["name"]


@pytest.mark.parametrize(
    ("gold", "candidates", "hits"),
    [
        ("D1", [["D1", "D2"]], [True, True]),
        ("D1", [["D2", "MESH:D1"]], [False, True]),
        ("OMIM:7", [["D1|7"]], [True, True]),
        ("D1+D2", [["D2"]], [True, True]),
        ("D1|D2", [["D1"], ["D3", "D2"]], [False, True]),
        ("D1|D2", [["D1"], ["D3"]], [False, False]),
        ("D1", [["D11"]], [False, False]),
    ],
)
def test_when_a_mention_is_right(gold, candidates, hits):
    answer = [{"candidates": [{"concept_id": id} for id in part]} for part in candidates]
    mention = Query("", "", (), (), "", frozenset(concept_ids(gold)), is_unseen=True)
    counts = Linking(format="table").counts(TaskData({"dev": [mention]}), "dev", [answer])
    assert counts.tolist() == [[1, *hits, 1, hits[0]]]


def test_a_dictionary_gains_only_the_mentions_of_earlier_splits(project):
    data = load_task(project.folder, "linking", "add_mentions=true").read()
    train, dev, _ = ({m.parts[0] for m in mentions} for mentions in data.splits.values())
    given, *later = (set(each.names["text"].to_pylist()) for each in data.dictionaries.values())
    assert [names - given for names in later] == [train, train | dev]


def test_dev_is_taken_from_train_by_document(project):
    rows = [f"big renal {n}\tXP:000000\t{n // 3}" for n in range(60)]
    (project.folder / "own.tsv").write_text("\n".join(["mention\tconcept_id\tdoc_id", *rows]))
    splits = load_task(project.folder, "linking", f"train={project.folder}/own.tsv", "dev=null")
    train, dev, _ = splits.read().splits.values()
    assert (len(train), len(dev)) == (54, 6)
    assert {each.document for each in train}.isdisjoint(each.document for each in dev)


def test_hard_negatives_are_near_and_of_other_concepts(project):
    class Letters:
        """Embeds a text as the counts of its letters."""

        def embed(self, texts, *_):
            counts = [np.bincount(list(text.encode()), minlength=128) for text in texts]
            return torch.nn.functional.normalize(torch.tensor(np.array(counts)).float())

        vectors = embed

    task, model = load_task(project.folder, "linking"), Letters()
    examples = task.training_examples(task.read(), None)
    negatives = examples.hard_negatives(model, task.linker_settings, 3)
    for mention, wrong in zip(examples.mentions, negatives, strict=True):
        scores = model.embed(examples.names) @ model.embed([mention.text])[0]
        scores[mention.positives] = -1
        torch.testing.assert_close(scores[wrong], scores.topk(3).values)


@pytest.mark.parametrize(
    ("mention", "parts"),
    [
        ("breast and ovarian cancer", ["breast cancer", "ovarian cancer"]),
        ("skin, lung and/or eye tumors", ["skin tumors", "lung tumors", "eye tumors"]),
        ("breast cancer or ovarian cancer", ["breast cancer", "ovarian cancer"]),
        ("cleft lip and palate", ["cleft lip and palate"]),
        ("anemia, sickle cell", ["anemia, sickle cell"]),
    ],
)
def test_composites_are_split(mention, parts):
    assert list(split_composite(mention)) == parts


def test_raw_pubtator_against_ctd(project):
    text = "Wilson disease (WD). WD, head and neck cancer, breast and ovarian cancer, pain."
    ids = {"WD,": "OMIM:277900", "head and neck cancer": "D2", "breast and ovarian cancer": "D3|D4"}
    rows = [
        f"1\t{(at := text.index(found))}\t{at + len(said)}\t{said}\tDisease\t{id}"
        for found, id in (ids | {"pain": "-1"}).items()
        for said in [found.rstrip(",")]
    ]
    (project.folder / "raw.txt").write_text(
        "\n".join([f"1|t|{text[:20]}", f"1|a|{text[21:]}", *rows])
    )
    (project.folder / "CTD_diseases.tsv").write_text(
        "# DiseaseName\tDiseaseID\tAltDiseaseIDs\tDefinition\tParentIDs\tSynonyms\n"
        "Wilson Disease\tMESH:D1\tOMIM:277900\t\t\t\nHead and Neck Cancer\tMESH:D2\t\t\t\t\n"
    )
    (project.folder / "raw.yaml").write_text(
        "{task: linking, format: pubtator, test: raw.txt, dictionary: CTD_diseases.tsv}"
    )
    data = load_task(project.folder, "raw").read()
    assert [each.parts for each in data.splits["test"]] == [
        ("Wilson disease",),
        ("head and neck cancer",),
        ("breast cancer", "ovarian cancer"),
    ]
    assert data.splits["test"][0].is_right("MESH:D1")
    assert "The concepts of 1 are not among them. 1 more have no concept" in data.notes[0]


def test_cometa_is_linked_to_snomed_codes(keblm, project):
    (meta := project.folder / "META").mkdir()
    write_umls(meta, 1)
    atoms = [("SNOMEDCT_US", "64033007", "Kidney"), ("MSH", "D007668", "Kidneys")]
    [file] = meta.glob("MRCONSO*")
    file.write_text(
        "".join(
            f"C1|ENG|P|L1|PF|S1|Y|A1||||{s}|PT|{code}|{name}|0|N||\n" for s, code, name in atoms
        )
    )
    (project.folder / "test.csv").write_text(
        "ID\tTerm\tGeneral SNOMED Label\tGeneral SNOMED ID\tSpecific SNOMED ID\tExample\n"
        '1\tkidneys\tKidney\t64033007\t9\t"my kidneys, they hurt\n'
    )
    (project.folder / "cometa.yaml").write_text(
        "{task: linking, format: cometa, test: test.csv, dictionary: META}"
    )
    dictionary = load_task(project.folder, "cometa").read().dictionaries["test"]
    assert dictionary.concepts_at(range(len(dictionary.concepts))) == [("64033007", "Kidney", [])]
    scores = json.loads(keblm("evaluate", "cometa.yaml", "--model", "backbone").out)
    assert scores["test"]["top1"] == 1
