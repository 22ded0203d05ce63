"""From one vocabulary to another."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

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


@pytest.fixture
def mapped(keblm):
    with Path("my terms.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("code", "term"), *TERMS])
    columns = "--source-set", "columns={concept_id: code, name: term}"
    options = "--dictionary", "terms.obo", "--out", "m.sssom.tsv", *columns
    return keblm("map", "backbone", "my terms.csv", *options)


def test_each_term_is_mapped_by_the_best_of_its_names(mapped):
    lines = [x for x in Path("m.sssom.tsv").read_text().splitlines() if not x.startswith("#")]
    rows = list(csv.DictReader(lines, delimiter="\t"))
    assert [(x["subject_id"], x["predicate_id"], x["object_id"]) for x in rows] == [
        ("my_terms:A%201", "skos:exactMatch", term_id(0, 0)),
        ("MESH:D2", "skos:exactMatch", term_id(1, 1)),
        ("my_terms:_-3%7Cx", "skos:closeMatch", term_id(3, 2)),
        ("my_terms:http%3A%2F%2Fa%2F4", "skos:exactMatch", "sssom:NoTermFound"),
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
    assert {"http://id.nlm.nih.gov/mesh/D2", "urn:keblm:my_terms:B5"} < set(iris)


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
