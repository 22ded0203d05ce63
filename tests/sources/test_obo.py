import gzip
import random

import fastobo
import pytest

from keblm_ray.errors import InputError
from keblm_ray.sources.obo import Obo

CLEAN = r"""format-version: 1.2
default-namespace: phenotype
import: http://example.invalid/other.obo

[Term]
id: X:1
name: Kidney anomaly
namespace: anatomy

[Term]
id: X:2
name: Sjögren's cyst ! a remark
def: "A \"sac\" ! with\: fluid\nand {a=b} \\." [JA:Not A Valid Xref] {source="x"}
comment: Rare! See {braces} too. {source="y"}
synonym: "NA" EXACT layperson [PMID:1]
synonym: "Sjögren's cyst" EXACT []
synonym: "cyst" BROAD []
synonym: "sac" []
exact_synonym: "007" []
is_a: X:1 {is_inferred="true", comment="see ! this"} ! Kidney anomaly
is_a: X:3
relationship: BFO:50 X:1 ! Kidney anomaly
relationship: develops_from Y:9

[Term]
id: X:3
name: obsolete thing
def: "Gone." []
is_obsolete: true

[Term]
id: X:4

[Typedef]
id: BFO:50
name: part of
is_a: BFO:51
"""


def read(tmp_path, content, name="x.obo", **settings):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Obo(path=str(tmp_path / name), **settings).read()


def rows(reading, table):
    return [tuple(row.values()) for row in reading.tables[table].to_pylist()]


def test_every_table(tmp_path):
    reading, cyst = read(tmp_path, CLEAN), "Sjögren's cyst"
    assert {table: rows(reading, table) for table in reading.tables} == {
        "concepts": [("X:1", "Kidney anomaly", ["anatomy"]), ("X:2", cyst, ["phenotype"])],
        "names": [("X:1", "Kidney anomaly"), ("X:2", cyst), ("X:2", "NA"), ("X:2", "007")],
        "descriptions": [("X:2", 'A "sac" ! with: fluid and {a=b} \\.')],
        "triples": [
            ("X:2", "is a", "X:1"),
            ("X:2", "part of", "X:1"),
            ("X:2", "develops from", "Y:9"),
        ],
        "documents": [("X:2", "Rare! See {braces} too.")],
    }
    assert reading.tally.dropped == {
        "repeated row of names": 1,
        "BROAD synonym": 1,
        "RELATED synonym": 1,
        "link to an obsolete term": 1,
        "obsolete term": 1,
        "term without a name": 1,
    }


def test_scopes_are_a_setting(tmp_path):
    names = read(tmp_path, CLEAN, scopes=["broad", "RELATED"]).tables["names"]["name"]
    assert names.to_pylist()[2:] == ["cyst", "sac"]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n\n", "\n").rstrip(),
        CLEAN.replace("\n", "  \n\n\t"),
        "My ontology\n\n" + CLEAN.replace("[Term]", "[TERM]").replace("\nname:", "\nName:"),
        CLEAN.replace("\nnamespace: anatomy", "\n\n[Term]\nid: X:1\nnamespace: anatomy"),
    ],
)
def test_other_savings_give_the_same_tables(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, CLEAN)


def test_gzip(tmp_path):
    assert read(tmp_path, gzip.compress(CLEAN.encode()), "x.obo.gz") == read(tmp_path, CLEAN)
    with pytest.raises(InputError, match=r"x\.obo\.gz cannot be read past line"):
        read(tmp_path, gzip.compress(CLEAN.encode())[:-30], "x.obo.gz")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[Term]\nid: X:1\nname: a\ndef: "secret', "line 4: expected text between"),
        ("[Term]\nid: X:1\nsecret", "line 3: expected `tag: value`"),
        ("\n[Term]\nname: secret", "line 2: a stanza needs exactly one id"),
        ("[Term]\nid: X:1\nname: a\nid: X:2\nname: b", "line 1: a stanza needs exactly one id"),
        ("[Term]\nid: X:1\nname: a\nrelationship: X:2", "line 4: expected `relationship"),
        ("id,name\nX:1,secret", r"no \[Term\] stanza"),
        ("", r"no \[Term\] stanza"),
        ("[Term]\nid: X:1\nname: " + "secret" * 200_000, "line 3: longer than 1,000,000"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
    ids=range(9),
)
def test_bad_files_are_refused_without_quoting_them(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(tmp_path, content)
    assert "x.obo" in str(refusal.value)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("seed", range(10))
def test_reads_what_fastobo_writes(tmp_path, seed):
    rng = random.Random(seed)

    def text():
        words = ("".join(rng.choices('ab"\\!{}[]:,=é', k=rng.randint(1, 6))) for _ in range(4))
        return " ".join(words)

    document, expected = fastobo.doc.OboDoc(), {}
    for number in range(30):
        name, synonym, definition = expected[f"X:{number}"] = f"n {text()}", text(), text()
        clauses = [
            fastobo.term.NameClause(name),
            fastobo.term.SynonymClause(fastobo.syn.Synonym(synonym, "EXACT")),
            fastobo.term.DefClause(definition),
        ]
        document.append(fastobo.term.TermFrame(fastobo.id.parse(f"X:{number}"), clauses))

    reading = read(tmp_path, str(document))
    assert rows(reading, "names") == [(id, n) for id, each in expected.items() for n in each[:2]]
    assert rows(reading, "descriptions") == [(id, each[2]) for id, each in expected.items()]
