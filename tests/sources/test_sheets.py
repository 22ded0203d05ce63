"""The three formats that are one sheet each: `ctd`, `msi` and `chebi20`."""

import random

import pytest

from keblm_ray.errors import InputError
from keblm_ray.sources import FORMATS
from tests.sources.readings import rows_of, saved_by_a_spreadsheet

LONG = 'The molecule is a C6"-modified lipid, which has a role as an antigen; it is rare.'
EDGES = ["node_1", "node_2", "node_1_type", "node_2_type", "node_1_name", "node_2_name"]
SHEETS = {
    "diseases": (
        "ctd",
        [
            ["DiseaseName", "DiseaseID", "Definition", "ParentIDs", "Synonyms", "AltDiseaseIDs"],
            ["Cyst, renal", "MESH:D1", "A sac.", "MESH:C|OMIM:007", "NA|Kidney cyst", "OMIM:1"],
            ["Diseases", "MESH:C", "", "", "", ""],
        ],
        {
            "concepts": [
                ("MESH:D1", "Cyst, renal", ["disease"]),
                ("MESH:C", "Diseases", ["disease"]),
            ],
            "names": [
                *(("MESH:D1", n) for n in ("Cyst, renal", "NA", "Kidney cyst")),
                ("MESH:C", "Diseases"),
            ],
            "descriptions": [("MESH:D1", "A sac.")],
            "triples": [("MESH:D1", "is a", "MESH:C"), ("MESH:D1", "is a", "OMIM:007")],
            "xrefs": [("MESH:D1", "alternative", "OMIM:1")],
        },
    ),
    "chemicals": (
        "ctd",
        [
            [
                "ChemicalName",
                "ChemicalID",
                "Definition",
                "ParentIDs",
                "MESHSynonyms",
                "CTDCuratedSynonyms",
            ],
            ['2",3"-ol', "MESH:C1", "", "MESH:D", "a|b", "c"],
        ],
        {
            "concepts": [("MESH:C1", '2",3"-ol', ["chemical"])],
            "names": [("MESH:C1", name) for name in ('2",3"-ol', "a", "b", "c")],
            "descriptions": [],
            "triples": [("MESH:C1", "is a", "MESH:D")],
            "xrefs": [],
        },
    ),
    "molecules": (
        "chebi20",
        [
            ["CID", "SMILES", "description"],
            ["007", "C#N", LONG],
            ["8", "C", "The molecule is small."],
        ],
        {"descriptions": [("007", LONG)]},
    ),
    "targets": (
        "msi",
        [
            EDGES,
            ["DB1", "90", "drug", "protein", "", "ACVR1"],
            ["carazolol", "90", "drug", "protein", "", "ACVR1"],
        ],
        {
            "concepts": [("90", "ACVR1", ["protein"]), ("carazolol", "carazolol", ["drug"])],
            "names": [("90", "ACVR1"), ("carazolol", "carazolol")],
            "triples": [("DB1", "interacts with", "90"), ("carazolol", "interacts with", "90")],
        },
    ),
}


def tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


@pytest.mark.parametrize("sheet", SHEETS)
def test_as_published_and_as_a_spreadsheet_saves_it(tmp_path, sheet):
    (format, (header, *rows), expected), file = SHEETS[sheet], tmp_path / "x.tsv"
    source, text = FORMATS[format](path=str(file)), tsv([header, *rows])
    if format == "ctd":
        text = '# "Terms of use\n# Fields:\n# ' + text.replace("\n", '\n# "\n', 1)
    file.write_text(text)
    reading = source.read()
    assert (rows_of(reading), reading.tally.records) == (expected, len(rows))
    assert reading.tally.dropped["concept without a name"] == (sheet == "targets")
    for seed in range(20):
        file.write_bytes(saved_by_a_spreadsheet(random.Random(seed), header, rows))
        assert source.read() == reading


@pytest.mark.parametrize("function", ["biological_function", "functional_pathway"])
def test_all_six_tables_of_the_interactome(tmp_path, function):
    links = {
        "drug_to_protein": ("d", "p", "drug", "protein"),
        "indication_to_protein": ("i", "p", "indication", "protein"),
        "protein_to_protein": ("p", "q", "protein", "protein"),
        f"protein_to_{function}": ("p", "f", "protein", function),
        f"{function}_to_{function}": ("f", "g", function, function),
    }
    prefixes = [f"{number}_" * (function == "biological_function") for number in range(1, 7)]
    for prefix, (name, row) in zip(prefixes, links.items(), strict=False):
        (tmp_path / f"{prefix}{name}.tsv").write_text(
            tsv([EDGES, [*row, *map(str.upper, row[:2])]])
        )
    treatments = [["drug", "drug_name", "indication", "indication_name"], ["d", "D", "i", "I"]]
    (tmp_path / f"{prefixes[5]}drug_indication_df.tsv").write_text(tsv(treatments))
    (tmp_path / "LICENSE").write_text("MIT")

    rows = rows_of(FORMATS["msi"](path=str(tmp_path)).read())
    assert sorted(map(" ".join, rows["triples"])) == [
        *("d interacts with p", "d treats i", "f falls under g", "i is related to p"),
        *("p has function f", "p interacts with q"),
    ]
    kinds = {"d": "drug", "i": "disease", "p": "protein", "q": "protein"}
    assert sorted(rows["concepts"]) == [
        (id, id.upper(), [kinds.get(id, "biological function")]) for id in "dfgipq"
    ]


@pytest.mark.parametrize(
    ("sheet", "row", "message"),
    [
        ("diseases", ["Cut", "MESH:D2", "sh"], "line 4: 3 cells, but the header has 6"),
        ("diseases", ["Cut", "MESH:D2", "", "", "Syno"], "line 4: 5 cells, but the header has 6"),
        ("targets", ["a", "b", "gene", "drug", "A", "B"], "line 4: no table of the interactome"),
    ],
)
def test_a_bad_row_is_named(tmp_path, sheet, row, message):
    format, rows, _ = SHEETS[sheet]
    (tmp_path / "x.tsv").write_text(tsv([*rows, row]))
    with pytest.raises(InputError, match=message):
        FORMATS[format](path=str(tmp_path / "x.tsv")).read()


@pytest.mark.parametrize(
    ("sheet", "row"),
    [("diseases", ["", "MESH:D2", "", "", "", ""]), ("molecules", ["", "C", LONG])],
)
def test_a_row_without_its_id_or_name_is_counted(tmp_path, sheet, row):
    format, rows, expected = SHEETS[sheet]
    (tmp_path / "x.tsv").write_text(tsv([*rows, row]))
    reading = FORMATS[format](path=str(tmp_path / "x.tsv")).read()
    assert (rows_of(reading), reading.tally.suspicious.total()) == (expected, 1)
