"""Invented records, in the layouts of the published sets."""

import json
import random
from functools import partial

import pytest

from keblm_ray.errors import InputError
from keblm_ray.sources.reading.records import NO_KEYS, TableKeys
from keblm_ray.tasks.examples import Mention, Pair
from keblm_ray.tasks.formats import SplitFiles, records
from keblm_ray.tasks.formats.documents import read_pubtator
from keblm_ray.tasks.formats.passages import read_conll, read_i2b2_2010, read_i2b2_2012
from tests.ontology import WORDS

read_plain_conll = partial(read_conll, columns={})


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes(content.encode())
    return SplitFiles(str(folder))


def found(passages):
    return [[(each.text[s.start : s.end], s.type) for s in each.spans] for each in passages]


def phrases(rng):
    """A sentence, as runs of words. Each is a span of some type, or of none."""
    return [
        (
            rng.choices([*WORDS, "é", "#", '"', "O"], k=rng.randint(1, 3)),
            rng.choice(["a", "b-c", ""]),
        )
        for _ in range(rng.randint(1, 5))
    ]


def typed(sentences):
    return [[(" ".join(words), type) for words, type in each if type] for each in sentences]


@pytest.mark.parametrize("scheme", ["BIIB", "BIES", "BILU"])
@pytest.mark.parametrize(("gap", "end"), [("\t", "\n"), (" NN ", "\r\n")])
def test_conll_in_any_scheme(tmp_path, scheme, gap, end):
    rng, lines = random.Random(0), [f"-DOCSTART-{gap}O", ""]
    for sentence in (sentences := [phrases(rng) for _ in range(30)]):
        for words, type in sentence:
            places = (
                scheme[0] + scheme[1] * (len(words) - 2) + scheme[2] if words[1:] else scheme[3]
            )
            tags = [f"{place}-{type}" if type else "O" for place in places]
            lines += map(gap.join, zip(words, tags, strict=True))
        lines += [""] * rng.randint(1, 2)
    passages = list(read_plain_conll(write(tmp_path, {"a.txt": end.join(lines)})))
    assert found(passages) == typed(sentences)
    assert {passage.document for passage in passages} == {"a.txt:1"}


@pytest.mark.parametrize("seed", range(5))
def test_i2b2_2010(tmp_path, seed):
    rng, note, concepts = random.Random(seed), [], []
    for line, sentence in enumerate(sentences := [phrases(rng) for _ in range(8)], start=1):
        seen = []
        for words, type in sentence:
            where = f"{line}:{len(seen)} {line}:{len(seen) + len(words) - 1}"
            concepts += [f'c="{" ".join(words).lower()}" {where}||t="{type}"'] * bool(type)
            seen += words
        note.append(" ".join(seen))
    files = {"site/txt/1.txt": "\n".join(note), "site/concept/1.con": "\n".join(concepts)}
    [spans] = found(read_i2b2_2010(write(tmp_path, files)))
    assert spans == [span for sentence in typed(sentences) for span in sentence]


def test_an_i2b2_2010_concept_may_cross_lines(tmp_path):
    files = {"txt/1.txt": "a sore\nrib .\n", "concept/1.con": 'c="sore rib" 1:1 2:0||t="problem"'}
    assert found(read_i2b2_2010(write(tmp_path, files))) == [[("sore\nrib", "problem")]]


def test_i2b2_2012(tmp_path):
    note = """<?xml version="1.0" encoding="UTF-8" ?>
<ClinicalNarrativeTemporalAnnotation><TEXT><![CDATA[
H&P showed a sore rib
]]></TEXT><TAGS>
<EVENT id="E0" start="1" end="4" text="H&P" type="TEST" />
<EVENT id="E1" start="5" end="11" text="showed" type="" />
<EVENT id="E2" start="12" end="22" text="a sore rib" type="PROBLEM" />
<TIMEX3 id="T0" start="1" end="2" type="DATE" />
</TAGS></ClinicalNarrativeTemporalAnnotation>"""
    passages = read_i2b2_2012(write(tmp_path, {"1.xml": note}))
    assert found(passages) == [[("H&P", "TEST"), ("a sore rib", "PROBLEM")]]


def test_pubtator(tmp_path):
    text = "\n7|t|Sore rib\n7|a|Big and bent eye.\n7\t0\t8\tSore rib\tDisease\t MESH:D1\n"
    text += "7\t9\t25\tBig and bent eye\tDisease\tD2|-1\tBig eye|bent eye\n7\tCID\tD1\tD2\n"
    [abstract] = read_pubtator(write(tmp_path, {"a.txt": text}))
    assert abstract.text == "Sore rib Big and bent eye."
    assert [(each.span, each.concepts, each.parts) for each in abstract.annotations] == [
        ((0, 8, "Disease"), ("D1",), ()),
        ((9, 25, "Disease"), ("D2",), ("Big eye", "bent eye")),
    ]


def test_biosyn(tmp_path):
    folder = write(
        tmp_path, {"7.concept": "7||0|9||T||big eye|bent eye|| D1+D2\n", "8.concept": ""}
    )
    [mention] = records.read_biosyn(folder)
    assert mention == Mention("7.concept:1", "7", ("big eye", "bent eye"), ("D1", "D2"))


def test_mednli(tmp_path):
    row = {"sentence1": "a", "pairID": "p", "sentence1_parse": "(a)", "sentence2": "b"}
    folder = write(tmp_path, {"mli_dev_v1.jsonl": json.dumps(row | {"gold_label": "neutral"})})
    assert list(records.read_pairs(folder, records.MEDNLI, NO_KEYS)) == [
        Pair("p", "p", "a", "b", "neutral")
    ]


def test_pubmedqa_never_reads_the_long_answer(tmp_path):
    entry = {
        "QUESTION": "q",
        "CONTEXTS": ["a", "b"],
        "LONG_ANSWER": "yes!",
        "final_decision": "yes",
    }
    files = {"ori_pqal.json": json.dumps({"1": entry, "2": entry})}
    folder = write(tmp_path, files | {"test_ground_truth.json": '{"2": "yes"}'})
    for pmid, is_test in (("1", False), ("2", True)):
        assert records.read_pubmedqa(folder, is_test) == [Pair(pmid, pmid, "q", "a b", "yes")]


@pytest.mark.parametrize(
    ("read", "files", "message"),
    [
        (read_plain_conll, {"a.txt": "a O\nSecret"}, "line 2: expected a word and its tag"),
        (read_plain_conll, {"a.txt": "O Secret"}, "line 1: the last column should be a tag"),
        (records.read_biosyn, {"a.concept": "7||Secret"}, "line 1: expected PMID"),
        (read_pubtator, {"a.txt": "7|t|Secret\n7\t1\t4\tSec\tT\tD"}, "not at these"),
        (read_pubtator, {"a.txt": "7|t|Secret\n8|a|Secret"}, "line 2: expected PMID"),
        (read_i2b2_2010, {"concept/1.con": ""}, "needs its note"),
        (
            read_i2b2_2010,
            {"txt/1.txt": "Secret", "concept/1.con": 'c="Secret" 1:1 1:1||t="test"'},
            "line 1: the note has no such words",
        ),
        (read_i2b2_2012, {"1.xml": "<a><Secret></a>"}, "line 1: this is not well-formed"),
        (
            lambda path: records.read_pairs(path, {}, NO_KEYS),
            {"a.csv": "sentence1,sentence2,label\nSecret,Secret,\n"},
            "line 2: label is empty",
        ),
    ],
)
def test_an_error_names_the_line_and_quotes_no_text(tmp_path, read, files, message):
    with pytest.raises(InputError, match=message) as error:
        list(read(write(tmp_path, files)))
    assert "Secret" not in str(error.value)


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("1\tShe\tO\n2\tache\tB-T\n3\tfever\tB-T\n", {}),
        ("1 She O\n2   O\n3 ache B-T\n4 fever B-T\n", {}),
        ("0 She PRP O\n1 ache NN B-T\n2 fever NN B-T\n", {}),
        ("# doc_id = 1\n# text = Vitamin B\nShe\tO\nache\tB-T\nfever\tB-T\n", {}),
        ("She\tO\n\xa0\tO\nache\tB-T\n \tB-T\nfever\tI-T\n", {}),
        ("s1 She O x\ns1 ache B-T x\ns1 fever B-T x\n", {"word": 2, "tag": 3}),
    ],
)
def test_conll_with_further_columns_and_odd_lines(tmp_path, content, columns):
    passages = list(read_conll(write(tmp_path, {"a.txt": content}), columns))
    assert [each.text for each in passages] == ["She ache fever"]
    assert found(passages) == [[("ache", "T"), ("fever", "T")]]


@pytest.mark.parametrize(
    "content", ["s1 She O\ns1 ache O\n", "0 3 She O\n4 8 ache O\n", "x a O\ns1.2 b O\ns1.3 c O"]
)
def test_conll_without_words_in_its_first_column_is_refused(tmp_path, content):
    with pytest.raises(InputError, match=r"columns: \{word: 2\}"):
        list(read_plain_conll(write(tmp_path, {"a.txt": content})))


def test_a_tasks_table_takes_the_keys_of_a_sources(tmp_path):
    (tmp_path / "a.txt").write_bytes(
        'D1\tok\t"Sjögren\nD2\tbad\tx\nD3\tok\tfever\n'.encode("latin-1")
    )
    files, keys = SplitFiles(str(tmp_path / "a.txt"), "latin-1"), TableKeys(where={"2": "ok"})
    mentions = records.read_mentions(files, {"concept_id": 1, "mention": 3}, keys)
    assert [(*x.parts, *x.concepts) for x in mentions] == [('"Sjögren', "D1"), ("fever", "D3")]
    assert files.tally.dropped.total() == 1


def test_a_rounded_gold_id_is_refused(tmp_path):
    files = write(tmp_path, {"a.csv": "mention,concept_id\na,3.38401E+15\n"})
    with pytest.raises(InputError, match="line 2: concept_id has an id that a spreadsheet"):
        list(records.read_mentions(files, {}, NO_KEYS))
