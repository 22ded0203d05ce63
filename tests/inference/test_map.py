"""From one vocabulary to another."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.ontology import term_id

SSSOM = Path(sys.prefix, "sssom/bin/python")
READ_BACK = """
import json, sys
from sssom.parsers import parse_sssom_table
from sssom.validators import validate
validate(mapping := parse_sssom_table(sys.argv[1]))
print(json.dumps([mapping.converter.expand(id) for id in mapping.df["subject_id"]]))
"""
TERMS = [
    *[("A 1", "=cmd()"), ("A 1", "big kidney"), ("MESH:D2", "small heart")],
    *[("-3|x", "sore liver"), ("-3|x", "white eye"), ("http://a/4", '"qzx\twvj"'), ("B5", "肾")],
]


IRIS = [
    "http://www.ebi.ac.uk/efo/EFO_0000270",
    "https://elsewhere.example/EFO_0000271",
    "http://www.orpha.net/ORDO/Orphanet_15",
    "http://ncicb.nci.nih.gov/xml/owl/EVS/Thesaurus.owl#C3224",
    "http://purl.obolibrary.org/obo/NCIT_C3225",
    "https://purl.obolibrary.org/obo/MESH_D001",
    "http://purl.bioontology.org/ontology/ICD10/J45.0",
    "http://e.example/find?id=a%20b",
    "http://e.example/skos_123",
    "http://e.example/terms/7/",
    "urn:uuid:6e8bc430-9c3a-11d9-9669-0800200c9a66",
]


def read_mapping(file):
    """Returns the rows, and a function that expands a CURIE by the file's own header."""
    lines = Path(file).read_text().splitlines()
    bases = yaml.safe_load("\n".join(x[1:] for x in lines if x.startswith("#")))["curie_map"]
    rows = csv.DictReader((x for x in lines if not x.startswith("#")), delimiter="\t")
    return list(rows), lambda curie: bases[curie.partition(":")[0]] + curie.partition(":")[2]


def write_terms(file, iris):
    terms = [(iri, f"{'sore ' * number}rib") for number, iri in enumerate(iris)]
    rdf, rdfs = (
        "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
        "http://www.w3.org/2000/01/rdf-schema#",
    )
    classes = (f'<s:Class r:about="{iri}" s:label="{name}"/>' for iri, name in terms)
    forms = {
        ".owl": f'<r:RDF xmlns:r="{rdf}" xmlns:s="{rdfs}">{"".join(classes)}</r:RDF>',
        ".json": json.dumps({"graphs": [{"nodes": [{"id": x, "lbl": y} for x, y in terms]}]}),
        ".obo": "".join(f"[Term]\nid: {iri}\nname: {name}\n" for iri, name in terms),
        ".csv": "concept_id,name\n" + "".join(f"{iri},{name}\n" for iri, name in terms),
    }
    Path(file).write_text(forms[Path(file).suffix])


@pytest.fixture
def mapped(keblm):
    with Path("my terms.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("code", "term"), *TERMS])
    columns = "--source-set", "columns={concept_id: code, name: term}"
    options = "--dictionary", "terms.obo", "--out", "m.sssom.tsv", *columns
    return keblm("map", "backbone", "my terms.csv", *options)


def test_each_term_is_mapped_by_the_best_of_its_names(mapped):
    rows, _ = read_mapping("m.sssom.tsv")
    assert [(x["subject_id"], x["predicate_id"], x["object_id"]) for x in rows] == [
        ("my_terms:A%201", "skos:exactMatch", term_id(0, 0)),
        ("MESH:D2", "skos:exactMatch", term_id(1, 1)),
        ("my_terms:_-3%7Cx", "skos:closeMatch", term_id(3, 2)),
        ("my_terms_2:4", "skos:exactMatch", "sssom:NoTermFound"),
        ("my_terms:B5", "skos:exactMatch", "sssom:NoTermFound"),
    ]
    assert (rows[0]["subject_label"], rows[0]["object_label"]) == ("'=cmd()", "Enlarged renal")
    assert rows[2]["confidence"] == "0.500"
    assert "Accepted: 2. To review: 1. Without a likely concept: 2." in mapped.err


@pytest.mark.parametrize(("more", "prefix"), [([], "d_target"), (["terms.obo"], "merged")])
def test_two_files_never_share_a_prefix(keblm, more, prefix):
    Path("other").mkdir()
    Path("d.tsv").write_text("1\tsore throat\n")
    Path("other/d.tsv").write_text("2\tsore throat\n")
    options = (f"--dictionary={each}" for each in ("other/d.tsv", *more))
    keblm("map", "backbone", "d.tsv", *options, "--out", "m.tsv")
    assert f"d:1\tsore throat\tskos:exactMatch\t{prefix}:2\t" in Path("m.tsv").read_text()


@pytest.mark.skipif(not SSSOM.exists(), reason="`make test` installs the sssom package")
def test_the_sssom_package_validates_it_and_keeps_every_row(mapped):
    done = subprocess.run([SSSOM, "-c", READ_BACK, "m.sssom.tsv"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    iris = json.loads(done.stdout)
    assert len(iris) == 5
    assert {"http://id.nlm.nih.gov/mesh/D2", "urn:keblm:my_terms:B5", "http://a/4"} < set(iris)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("d.tsv --dictionary terms.obo --out d.tsv", "it is a file that is read"),
        ("d.tsv --dictionary terms.obo --out m.csv", "should end in .sssom.tsv"),
        (
            "recipe.yaml --dictionary terms.obo --out m.tsv",
            "SOURCE: its name does not tell its format",
        ),
        ("d.tsv --out m.tsv", "Missing option"),
        ("d.tsv --dictionary terms.obo --out m.tsv --accept-at 95", "such as 0.95"),
    ],
)
def test_a_mistake_writes_nothing(keblm, arguments, message):
    Path("d.tsv").write_text("A1\tbig kidney\n")
    assert message in keblm("map", "backbone", *arguments.split(), status=2).err
    assert not list(Path().glob("m.*"))


def test_a_file_that_is_read_through_a_link_is_not_overwritten(keblm):
    Path("real.sssom.tsv").write_text(content := "concept_id\tname\nA\tkidney\n")
    Path("link.tsv").symlink_to("real.sssom.tsv")
    arguments = "terms.obo", "--dictionary", "link.tsv", "--out", "real.sssom.tsv"
    assert "it is a file that is read" in keblm("map", "backbone", *arguments, status=2).err
    assert Path("real.sssom.tsv").read_text() == content


@pytest.mark.parametrize(("ours", "theirs"), [("a.owl", "b.json"), ("a.csv", "b.obo")])
def test_each_iri_comes_back_as_it_came_in(keblm, ours, theirs):
    write_terms(ours, IRIS)
    write_terms(theirs, IRIS[::-1])
    keblm("map", "backbone", ours, "--dictionary", theirs, "--out", "m.sssom.tsv")
    rows, expand = read_mapping("m.sssom.tsv")
    assert [expand(row["subject_id"]) for row in rows] == IRIS
    assert [expand(row["object_id"]) for row in rows] == IRIS[::-1]
    assert (rows[0]["subject_id"], rows[2]["subject_id"]) == ("EFO:0000270", "Orphanet:15")
    if SSSOM.exists() and ours == "a.owl":
        done = subprocess.run([SSSOM, "-c", READ_BACK, "m.sssom.tsv"], capture_output=True)
        assert sorted(json.loads(done.stdout)) == sorted(IRIS)


def test_a_prefix_means_what_the_ontology_says_on_both_sides(keblm):
    ids = ["OMIMPS:100", "EFO:0000270", "HP:0000001"]
    write_terms("a.csv", ids)
    write_terms("b.obo", ids)
    header = 'idspace: OMIMPS https://omim.org/phenotypicSeries/PS "series"\n'
    Path("b.obo").write_text(header + Path("b.obo").read_text())
    keblm("map", "backbone", "a.csv", "--dictionary", "b.obo", "--out", "m.sssom.tsv")
    rows, expand = read_mapping("m.sssom.tsv")
    assert [row["subject_id"] for row in rows] == [row["object_id"] for row in rows] == ids
    assert list(map(expand, ids)) == [
        "https://omim.org/phenotypicSeries/PS100",
        "http://www.ebi.ac.uk/efo/EFO_0000270",
        "http://purl.obolibrary.org/obo/HP_0000001",
    ]


def test_an_acronym_counts_only_where_a_side_has_no_full_name(keblm):
    ours = [
        *["mitral stenosis|MS", "pleural effusion|PE", "cryopyrin syndrome|CAPS", "PE"],
        *["SIDS|sudden infant death", "chronic obstructive lung disease|COPD", "ADHD"],
        *["aortic stenosis|AS syndrome", "nephrosis|NS type 1", "short stature|KBG syndrome"],
    ]
    theirs = [
        *["multiple sclerosis|MS", "mitral stenosis", "pulmonary embolism|PE"],
        *["CAPS|catastrophic antiphospholipid syndrome", "crib death|SIDS", "sudden infant death"],
        *["COPD", "attention deficit|ADHD"],
        *["Angelman syndrome|AS syndrome", "Noonan syndrome|NS type 1", "KBG syndrome"],
    ]
    for side, terms in ("A", ours), ("B", theirs):
        rows = (
            f"{side}:{n},{name}\n" for n, names in enumerate(terms) for name in names.split("|")
        )
        Path(f"{side}.csv").write_text(f"concept_id,name\n{''.join(rows)}")
    keblm("map", "backbone", "A.csv", "--dictionary", "B.csv", "--out", "m.sssom.tsv")
    rows, _ = read_mapping("m.sssom.tsv")
    accepted = {x["subject_id"]: x["object_id"] for x in rows if x["comment"].startswith("accept")}
    assert accepted == {"A:0": "B:1", "A:4": "B:5", "A:5": "B:6", "A:6": "B:7", "A:9": "B:10"}
    assert (rows[3]["predicate_id"], rows[3]["object_id"]) == ("skos:closeMatch", "B:2")
