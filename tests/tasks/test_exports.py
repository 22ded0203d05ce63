"""Labels as doccano, Label Studio and Usagi export them, in the layouts of those tools' writers."""

import json
import random
from pathlib import Path

import pytest

from keblm_ray.config.settings import validate
from keblm_ray.errors import InputError
from keblm_ray.tasks.formats import SplitFiles
from keblm_ray.tasks.formats.spans import read_spans
from keblm_ray.tasks.linking import Linking
from keblm_ray.tasks.tagging import Tagging
from tests.sources.readings import zipped

WORDS = ["sore", "rib", "e\u0301te\u0301", "β1", "😀x", "🙂🙂", "a\r\nb", 'a"b']


def random_texts(seed):
    """Returns texts, each with the start, end and id of its spans."""
    rng, texts = random.Random(seed), []
    for _ in range(5):
        words = [f"{rng.choice(WORDS)}word{at}" for at in range(rng.randint(1, 9))]
        text = " ".join(words)
        spans = [(text.index(x), text.index(x) + len(x), f"D{len(x)}") for x in words[1::2]]
        texts.append((text, spans))
    return texts


def in_utf16(text):
    return len(text.encode("utf-16-le")) // 2


def counted(text, spans, size):
    return [(size(text[:a]), size(text[:b]), text[a:b], id) for a, b, id in spans]


def lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def ours(texts):
    def span(start, end, quoted, id):
        return {"start": start, "end": end, "type": "T", "concept_id": id, "label": "Name"}

    return lines({"text": t, "spans": [span(*x) for x in counted(t, s, len)]} for t, s in texts)


def doccano(texts, size=in_utf16, text_key="text", key="label"):
    def span(start, end, quoted, id):
        entity = {"id": 1, "label": id, "start_offset": start, "end_offset": end}
        return entity if key in ("entities", "annotations") else [start, end, id]

    return lines(
        {"id": at, text_key: t, key: [span(*x) for x in counted(t, s, size)], "Comments": []}
        for at, (t, s) in enumerate(texts)
    )


def region(start, end, quoted, **more):
    return {"start": start, "end": end, "text": quoted.replace("\n", "\\n"), **more}


def label_studio(texts, size=len, concept=lambda id: {"text": [id]}):
    def results(start, end, quoted, id):
        value = region(start, end, quoted, labels=["T"])
        return [{"value": value}, {"value": region(start, end, quoted) | concept(id)}]

    def task(at, text, spans):
        result = [result for span in counted(text, spans, size) for result in results(*span)]
        result += [{"value": {"choices": ["Read"]}}, {"from_id": "a", "type": "relation"}]
        return {"id": at, "annotations": [{"result": result}], "data": {"n": "1", "note": text}}

    return json.dumps([task(at, *text) for at, text in enumerate(texts)], indent=1)


def label_studio_min(texts):
    added = {"annotator": 1, "annotation_id": 5, "created_at": "2024-01-01T10:00:00.000000Z"}
    return json.dumps(
        [
            {"note": text, "id": at, **added}
            | {"label": [region(*x[:3], labels=[x[3]]) for x in counted(text, spans, len)]}
            for at, (text, spans) in enumerate(texts)
        ]
    )


FORMS = {
    "ours": ours,
    "doccano": doccano,
    "doccano, imported": lambda texts: doccano(texts, len),
    "doccano, CR LF as one": lambda texts: doccano(texts, lambda t: in_utf16(t.replace("\r", ""))),
    "doccano, relations": lambda texts: doccano(texts, key="entities"),
    "doccano, data": lambda texts: doccano(texts, text_key="data"),
    "doccano, labels": lambda texts: doccano(texts, key="labels"),
    "doccano, annotations": lambda texts: doccano(texts, key="annotations"),
    "Label Studio": label_studio,
    "Label Studio, UTF-16": lambda texts: label_studio(texts, in_utf16),
    "Label Studio, taxonomy": lambda x: label_studio(x, len, lambda id: {"taxonomy": [["A1", id]]}),
    "JSON-MIN": label_studio_min,
}


def read(tmp_path, files):
    split = SplitFiles(zipped(tmp_path / "x.zip", files))
    documents = [
        (document.text, [(*mark.span[:2], *mark.concepts) for mark in document.annotations])
        for document in read_spans(split)
    ]
    return documents, split.tally


@pytest.mark.parametrize("form", FORMS)
def test_every_export_gives_the_spans_that_were_marked(tmp_path, form):
    for texts in map(random_texts, range(20)):
        documents, tally = read(tmp_path, {"a.json": FORMS[form](texts)})
        assert (documents, tally.dropped) == (texts, {})


def test_only_what_a_person_finished_is_a_label(tmp_path):
    def marks(start, end, **more):
        return {"result": [{"value": {"start": start, "end": end, "labels": ["D1"]}}], **more}

    tasks = [
        {"annotations": [], "predictions": [marks(0, 3)], "drafts": [marks(0, 3)]},
        {"annotations": [marks(0, 3, was_cancelled=True)]},
        {"annotations": [marks(0, 3, updated_at="2023"), marks(4, 7, updated_at="2024")]},
        {"annotations": [marks(0, 3, ground_truth=True), marks(4, 7, updated_at="2024")]},
        {"annotations": [{"result": []}], "predictions": [marks(0, 3)]},
    ]
    export = [task | {"id": id, "data": {"text": "big eye"}} for id, task in enumerate(tasks)]
    documents, tally = read(tmp_path, {"a.json": json.dumps(export)})
    assert [spans for _, spans in documents] == [[(4, 7, "D1")], [(0, 3, "D1")], []]
    assert sorted(tally.dropped.values()) == [2, 2]


def test_doccano_has_each_text_in_the_file_of_each_member(tmp_path):
    texts = [("big eye", [(0, 3, "D1")]), ("sore rib", [(5, 8, "D2")])]
    files = {
        "admin.jsonl": doccano([texts[0], ("sore rib", [])]),
        "other.jsonl": doccano([("big eye", []), texts[1]]),
    }
    assert read(tmp_path, files)[0] == texts


@pytest.fixture
def task(tmp_path, monkeypatch):
    """Reads a task whose test split is one file."""
    monkeypatch.chdir(tmp_path)

    def read_task(kind, name, content, names="D1,mitral stenosis\nD2,rash\n", **keys):
        Path(name).write_bytes(content.encode(keys.get("encoding", "utf-8")))
        Path("names.csv").write_text(f"concept_id,name\n{names}")
        if kind is Tagging:
            return validate(kind, {"test": name, **keys}).read(["T"])
        return validate(kind, {"test": name, "dictionary": "names.csv", **keys}).read()

    return read_task


NOTE = [("mitral stenosis (MS), bad MS", [(0, 15, "D1"), (26, 28, "D1")])]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("write", [ours, doccano, label_studio, label_studio_min])
def test_an_export_needs_no_format(task, write, encoding):
    queries = task(Linking, "a.json", write(NOTE), encoding=encoding).splits["test"]
    assert [(query.text, query.concepts) for query in queries] == [("mitral stenosis", ("D1",))] * 2
    for keys in {}, {"format": "spans"}, {"format": "conll"}:
        [passage] = task(Tagging, "a.json", write(NOTE), encoding=encoding, **keys).splits["test"]
        assert [span[:2] for span in passage.spans] == [(0, 15), (26, 28)]


@pytest.mark.parametrize(
    ("kind", "name", "content"),
    [
        (Tagging, "a.txt", "[\tO\nrash\tB-T\n"),
        (Tagging, "a.txt", "\n1|t|A rash\n1\t2\t6\trash\tT\tD2\n"),
        (Linking, "a.txt", "1|t|A rash\n1\t2\t6\trash\tT\tD2\n"),
        (Linking, "a.csv", "mention,concept_id\nrash,D2\n"),
        (Linking, "a.jsonl", '{"mention": "rash", "concept_id": "D2"}\n'),
    ],
)
def test_other_formats_need_none_either(task, kind, name, content):
    [example] = task(kind, name, content).splits["test"]
    assert example.text.endswith("rash")


TRAINER = '{"projects": [{"name": "p", "documents": [{"text": "Secret", "annotations": []}]}]}'
WEBANNO = "#FORMAT=WebAnno TSV 3.3\n\n#Text=Secret\n1-1\t0-6\tSecret\t_\t\n"


@pytest.mark.parametrize(
    ("kind", "name", "content", "keys"),
    [
        (Tagging, "a.tsv", WEBANNO, {}),
        (Tagging, "a.tsv", WEBANNO, {"format": "conll", "columns": {"word": 3, "tag": 4}}),
        (Linking, "a.json", TRAINER, {}),
        (Linking, "a.json", TRAINER, {"format": "table", "root": "projects"}),
        (Tagging, "a.xmi", '<?xml version="1.0"?><xmi:XMI sofaString="Secret"/>', {}),
        (Tagging, "a.jsonl", '{"content": "Secret", "annotation": []}', {}),
        (Tagging, "a.jsonl", '{"text": "Secret", "label": ["positive"]}', {}),
        (Tagging, "a.jsonl", '{"text": "Secret", "spans": [{"start": 0, "end": 6}]}', {}),
        (Tagging, "a.xml", "<GateDocument>Secret</GateDocument>", {}),
        (Tagging, "a.csv", "annotation_id,label,text\n1,[],Secret\n", {}),
        (Linking, "a.csv", "annotation_id,label,text\n1,[],Secret\n", {}),
        (Linking, "a.jsonl", doccano([("Secret", [])]), {"format": "table"}),
    ],
)
def test_any_other_export_is_told_what_we_take(task, kind, name, content, keys):
    with pytest.raises(InputError, match="We take doccano's JSON Lines, Label Studio's") as error:
        task(kind, name, content, **keys)
    assert "Secret" not in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ours([("Secret", [(0, 0, "D1")])]), "line 1: span 1 is not at its offsets"),
        ('\n{"text": "Secret", "label": [[2, 9, "T"]]}', "line 2: a span is not at its offsets"),
        ('{"text": "Secret", "label": [[-1, 2, "T"]]}', "line 1: .* whole numbers"),
        ('{"id": "1", "spans": []}', "not their text"),
        (label_studio([("Secret", [(0, 3, "D1")])]).replace('"Sec"', '"ret"'), "item 1: a span"),
        ("", "is empty"),
    ],
)
def test_a_fault_names_its_place(task, content, message):
    with pytest.raises(InputError, match=message) as error:
        task(Tagging, "a.json", content, format="spans")
    assert "Secret" not in str(error.value)


def test_an_empty_file_beside_others_is_refused(tmp_path):
    path = zipped(tmp_path / "x.zip", {"a.conll": "rash\tB-T\n", "b.conll": ""})
    with pytest.raises(InputError, match=r"b\.conll is empty"):
        validate(Tagging, {"format": "conll", "test": path}).read(["T"])


OMOP = "101,hypertension\n102,asthma\n103,positive\n"
SAVED = """\
sourceCode,sourceName,sourceFrequency,matchScore,mappingStatus,conceptId,conceptName,mappingType
1,high blood pressure,9,0.50,APPROVED,101,hypertension,MAPS_TO
1,high blood pressure,9,0.50,APPROVED,103,positive,MAPS_TO_VALUE
2,"asthma, and high BP",3,0.40,APPROVED,102,asthma,MAPS_TO
2,"asthma, and high BP",3,0.40,APPROVED,101,hypertension,MAPS_TO
3,see letter,1,0.00,APPROVED,0,Unmapped,MAPS_TO
4,low pressure,1,0.70,UNCHECKED,101,hypertension,MAPS_TO
5,wheeze,1,0.30,FLAGGED,102,asthma,MAPS_TO
"""
FOR_REVIEW = """\
sourceCode,sourceName,matchScore,targetConceptId,targetConceptName
1,high blood pressure,0.5,101,hypertension
2,"asthma, and high BP",0.4,102,asthma
2,"asthma, and high BP",0.4,101,hypertension
3,see letter,0.0,0,Unmapped
"""
SOURCE_TO_CONCEPT = """\
source_code,source_concept_id,source_code_description,target_concept_id
1,0,high blood pressure,101
2,0,"asthma, and high BP",102
2,0,"asthma, and high BP",101
3,0,see letter,0
"""
COLUMNS = {"format": "table", "columns": {"mention": "sourceName", "concept_id": "conceptId"}}


@pytest.mark.parametrize("names", [OMOP, f"0,No matching concept\n{OMOP}"])
@pytest.mark.parametrize(
    ("content", "keys"), [(SAVED, {}), (SAVED, COLUMNS), (FOR_REVIEW, {}), (SOURCE_TO_CONCEPT, {})]
)
def test_usagi_gives_its_approved_mappings(task, content, keys, names):
    data = task(Linking, "a.csv", content, names, **keys)
    assert [(query.text, query.concepts) for query in data.queries["test"]] == [
        ("high blood pressure", ("101",)),
        ("asthma, and high BP", ("102", "101")),
        ("see letter", ()),
    ]


def test_a_status_that_usagi_lacks_is_suspicious(task):
    data = task(Linking, "a.csv", SAVED.replace("FLAGGED", "OK"), OMOP)
    assert any("suspicious: row whose mappingStatus" in note for note in data.notes)


def test_where_may_choose_other_statuses(task):
    data = task(Linking, "a.csv", SAVED, OMOP, where={"mappingStatus": "FLAGGED"})
    assert [query.text for query in data.splits["test"]] == ["wheeze"]


def test_zero_is_a_concept_in_a_dictionary_that_has_it(task):
    data = task(Linking, "a.csv", "mention,concept_id\nfever,0\n", "0,pyrexia\n1,rash\n")
    assert data.splits["test"][0].concepts == ("0",)


def test_a_guess_is_taken_only_for_a_short_form_that_the_dictionary_lacks(task):
    text = "A fever. Malaria (FM), then FM. Malaria (FAP), then FAP."
    spans = [(9, 16, "D1"), (28, 30, "D1"), (32, 39, "D1"), (52, 55, "D2")]
    data = task(Linking, "a.json", ours([(text, spans)]), "D1,malaria\nD2,FAP\n")
    assert [(query.text, query.is_guess) for query in data.splits["test"][1::2]] == [
        ("Malaria", True),
        ("FAP", False),
    ]
