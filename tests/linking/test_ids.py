import json
import random
from pathlib import Path

import pytest

from keblm_ray.linking.ids import concept_ids


@pytest.mark.parametrize(
    ("cell", "ids"),
    [
        ("MESH:D1 | D2+omim: 3", ["D1", "D2", "3"]),
        ("D1,D2", ["D1", "D2"]),
        ("4313; HP:0000118, 1234-5,", ["4313", "HP:0000118", "1234-5"]),
        ("D1,-,CUI-less", ["D1"]),
        ("UMLS:C1", ["C1"]),
        ("D002544|-1", ["D002544"]),
        *((none, []) for none in ("-1", "-", "CUI-less", " ", "-1,-1")),
        *((one, [one]) for one in ("p|SUB|A|10|T", "c|DEL|436_436+1|AG", "|DUP|5||", "CD4+")),
        ("1,2-diol", ["1,2-diol"]),
        ("p|SUB|A|10|T;rs12", ["p|SUB|A|10|T", "rs12"]),
        ("rs12,c|SUB|A|IVS9+4|T", ["rs12", "c|SUB|A|IVS9+4|T"]),
    ],
)
def test_a_cell_of_ids(cell, ids):
    assert list(concept_ids(cell)) == ids


def test_a_test_split_with_no_id_of_the_dictionary_scores_nothing_and_says_why(keblm):
    Path("names.csv").write_text("concept_id,name\np|SUB|G|99|R,G99R\n")
    Path("test.csv").write_text("mention,concept_id\nA10T,p|SUB|A|10|T\n")
    Path("t.yaml").write_text(
        "{task: linking, format: table, test: test.csv, dictionary: names.csv}"
    )
    out, err = keblm("evaluate", "t.yaml", "--model", "backbone")
    assert json.loads(out)["test"]["top1"] == 0
    assert "none of its concept ids is in" in err


def test_ids_come_back_however_they_are_joined():
    rng = random.Random(0)
    for _ in range(500):
        ids = [f"{rng.choice(['D', 'C', 'HP:', ''])}{rng.randrange(999)}" for _ in range(4)]
        prefixes, joiners = ["", "", "MESH:", "OMIM:", "UMLS:"], ["|", "+", ",", ";", " | ", ", "]
        cell = ids[0] + "".join(rng.choice(joiners) + rng.choice(prefixes) + id for id in ids[1:])
        assert list(concept_ids(cell)) == ids, cell


OBO = (
    "[Term]\nid: X:1\nname: small heart\n\n[Term]\nid: X:2\nname: big kidney\nalt_id: X:9\n\n"
    "[Term]\nid: X:8\nname: old\nis_obsolete: true\nreplaced_by: X:2\n"
)
MRCONSO = "C1|ENG|P|L1|PF|S1|Y|A1||||MSH|PT|D1|big kidney|0|N||\n"


@pytest.mark.parametrize(
    ("file", "names", "gold", "top1"),
    [
        ("d.obo", OBO, ["X:9", "X:8", "X:2", "X:1"], 0.75),
        ("MRCONSO.RRF", MRCONSO, ["UMLS:C1", "CUI-less", "-"], 1),
        ("d.tsv", "concept_id\tname\nD1\tbig kidney\n", ["D2,D1"], 1),
        (
            "d.tsv",
            "concept_id\tname\np|SUB|G|99|R\tbig kidney\n",
            ["p|SUB|A|10|T", "p|SUB|G|99|R"],
            0.5,
        ),
    ],
)
def test_gold_ids_are_matched_with_the_dictionarys(keblm, file, names, gold, top1):
    Path(file).write_text(names)
    Path("test.tsv").write_text(
        "mention\tconcept_id\n" + "".join(f"big kidney\t{x}\n" for x in gold)
    )
    Path("t.yaml").write_text(
        f"{{task: linking, format: table, test: test.tsv, dictionary: {file}}}"
    )
    assert (
        json.loads(keblm("evaluate", "t.yaml", "--model", "backbone").out)["test"]["top1"] == top1
    )
