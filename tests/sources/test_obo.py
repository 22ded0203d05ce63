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
        "xrefs": [],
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
        ("", "is empty"),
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


def term(*lines, header=""):
    return f"{header}\n[Term]\nid: X:1\nname: a\n\n[Term]\nid: X:2\nname: b\n" + "\n".join(lines)


IRI = '{http://purl.obolibrary.org/obo/IAO_0000233="https://example.org/1", b="c"}'


@pytest.mark.parametrize(
    ("lines", "table", "expected"),
    [
        (['def: "The so-called "big" one." []'], "descriptions", ['The so-called "big" one.']),
        (['def: "A "[x]" 5" long" [a:1 "why"]'], "descriptions", ['A "[x]" 5" long']),
        (['def: "The "big" [sic] one." []'], "descriptions", ['The "big" [sic] one.']),
        (['def: "Near."[PMID:1 "a paper"]'], "descriptions", ["Near."]),
        (['def: "Sloppy." [a:b[1]]'], "descriptions", ["Sloppy."]),
        (['def: "A." [] ! C:\\', 'synonym: "c" EXACT []'], "names", ["b", "c"]),
        (["relationship: binds_CD4 X:1"], "triples", ["binds CD4"]),
        (['def: "Close."[PMID:1]'], "descriptions", ["Close."]),
        (['def: "One \\', "two: \\", 'three." []'], "descriptions", ["One two: three."]),
        (["comment: One \\", "two."], "documents", ["One two."]),
        (["comment: See C:\\", "is_a: X:1"], "triples", ["is a"]),
        (['synonym: "the "big" one" EXACT []'], "names", ["b", 'the "big" one']),
        (['synonym: "c" exact_match []'], "names", ["b"]),
        ([f"comment: Rare. {IRI}"], "documents", ["Rare."]),
        (
            [f"is_a: X:1 {IRI} ! a", f"relationship: part_of X:1 {IRI}"],
            "triples",
            ["is a", "part of"],
        ),
        (["relationship: BFO:0000050 X:1 ! part of a"], "triples", ["part of"]),
        (
            ["relationship: RO:9 X:1", "[Typedef]", "id: r", "name: eats", "xref: RO:9"],
            "triples",
            ["eats"],
        ),
        (["relationship: http://example.org/o#hasPart X:1"], "triples", ["has part"]),
        (["relationship: RO:9 X:1"], "triples", []),
        (['relationship: has_part X:1 {cardinality="0"}'], "triples", []),
        (['is_a: X:1 {gci_relation="part_of", gci_filler="T:1"}'], "triples", []),
        (["alt_id: X:9", 'xref: MESH:D1 "Its name" {a="b"}'], "xrefs", ["alternative", "xref"]),
    ],
)
def test_what_real_ontologies_contain(tmp_path, lines, table, expected):
    assert [
        row[1] for row in rows(read(tmp_path, term(*lines)), table) if row[0] == "X:2"
    ] == expected


def test_a_relation_without_words_is_suspicious_until_it_is_given_some(tmp_path):
    content = term("relationship: RO:9 X:1")
    [reason] = read(tmp_path, content).tally.suspicious
    assert "the key relations" in reason
    assert "RO:9" in reason
    assert rows(read(tmp_path, content, relations={"RO:9": "eats"}), "triples") == [
        ("X:2", "eats", "X:1")
    ]


def test_a_synonyms_type_may_give_its_scope_or_discard_it(tmp_path):
    header = 'synonymtypedef: old "discarded synonym"\nsynonymtypedef: uk "British" EXACT\n'
    synonyms = ['"c" uk', '"d" BROAD uk', '"e" EXACT old', '"f" EXACT DEPRECATED']
    reading = read(tmp_path, term(*(f"synonym: {each} []" for each in synonyms), header=header))
    assert reading.tables["names"]["name"].to_pylist() == ["a", "b", "c"]
    assert reading.tally.dropped == {"BROAD synonym": 1, "discarded synonym": 2}


def test_another_encoding_is_named_by_its_line_and_read_by_its_key(tmp_path):
    content = term(*["comment: filler"] * 2000, 'synonym: "Sjögren" EXACT []').encode("latin-1")
    with pytest.raises(InputError, match=r"line 2009: this is not UTF-8.*the key encoding"):
        read(tmp_path, content)
    assert rows(read(tmp_path, content, encoding="latin-1"), "names")[-1] == ("X:2", "Sjögren")
