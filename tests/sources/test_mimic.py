"""Invented notes in MIMIC-III's layout."""

import csv
import gzip
import random

import pytest

from keblm_ray.config.settings import validate
from keblm_ray.errors import InputError
from keblm_ray.sources.mimic import MimicNotes
from tests.sources.readings import rows_of, saved_by_a_spreadsheet

HEADER = ["ROW_ID", "SUBJECT_ID", "CATEGORY", "DESCRIPTION", "ISERROR", "TEXT"]
STAY = 'Seen on [**2101-3-4**] by Dr. [**Last Name\n(STitle) 12**].\n\nSays "sore, 7/10".\n# Renal'
NOTES = [
    ["1", "7", "Discharge summary", "Report", "", STAY],
    ["2", "7", "Physician ", "Progress", "", "Stable [** unclosed, 2 mg. [**Name 3**] agrees"],
    ["3", "8", "Physician ", "Progress", "1", "Wrong patient"],
    ["4", "8", "ECG", "Report", "", " [**2101-3-5**]\n"],
]


def write(folder, notes=NOTES):
    with gzip.open(folder / "NOTEEVENTS.csv.gz", "wt", newline="") as file:
        csv.writer(file).writerows([HEADER, *notes])
    return folder


def read(folder, **settings):
    return validate(MimicNotes, {"path": str(folder), **settings}).read()


def test_errors_and_placeholders_are_dropped(tmp_path):
    reading = read(write(tmp_path))
    assert rows_of(reading)["documents"] == [
        ("1", 'Seen on   by Dr.  .\n\nSays "sore, 7/10".\n# Renal'),
        ("2", "Stable [** unclosed, 2 mg.   agrees"),
    ]
    assert reading.tally.records == 4
    assert reading.tally.dropped == {"marked as an error": 1, "empty text for documents": 1}


def test_categories_are_matched_in_any_case_and_must_exist(tmp_path):
    reading = read(write(tmp_path), categories=["physician", "ECG"], placeholders="keep")
    assert rows_of(reading)["documents"] == [("2", NOTES[1][-1]), ("4", "[**2101-3-5**]")]
    assert reading.tally.dropped["of another category"] == 1
    with pytest.raises(InputError, match=r"categories\.0: it is none of .*Discharge summary"):
        read(tmp_path, categories=["Discharge"])


@pytest.mark.parametrize("seed", range(10))
def test_any_text_survives_a_spreadsheet(tmp_path, seed):
    rng = random.Random(seed)
    texts = ["a" + "".join(rng.choices('ab ,;|"\n#é', k=30)) + "z" for _ in range(5)]
    notes = [[str(id), "7", "Echo", "Report", "", text] for id, text in enumerate(texts)]
    (tmp_path / "noteevents.csv").write_bytes(saved_by_a_spreadsheet(rng, HEADER, notes))
    assert [text for _, text in rows_of(read(tmp_path))["documents"]] == texts


@pytest.mark.parametrize(
    "row",
    [
        '5,7,Echo,Report,,"secret\nsecret',
        '5,7,Echo,Report,,"secret" secret',
        "5,7,Echo,Report,,secret, secret",
        "5,7,Echo,Report,secret,secret",
        "secret,secret,secret,secret,,secret",
        "secret " * 200_000,
    ],
    ids=["unclosed", "stray quote", "unquoted", "flag", "id", "long"],
)
def test_an_error_names_the_line_and_quotes_nothing(keblm, project, row):
    (project.folder / "NOTEEVENTS.csv").write_text(f"{','.join(HEADER)}\n{row}\n")
    printed = keblm("inspect", "mimic-notes", "NOTEEVENTS.csv", status=2)
    assert "NOTEEVENTS.csv, line 2: " in printed.err
    assert "secret" not in printed.out + printed.err


def test_notes_as_r_saves_them(tmp_path):
    notes = [["1e+05", "7", "ECG", "x", "NA", "Sinus."], ["174.0", "7", "ECG", "x", "NA", "NA"]]
    assert rows_of(read(write(tmp_path, notes)))["documents"] == [("100000", "Sinus.")]


def test_mimic_iv_note(tmp_path):
    header = "note_id,subject_id,hadm_id,note_type,note_seq,charttime,storetime,text\n"
    (tmp_path / "discharge.csv").write_text(
        header + '1-DS-1,1,2,DS,1,,," \nDr. ___, said\n_____"\n'
    )
    (tmp_path / "radiology.csv").write_text(header + "1-RR-1,1,2,RR,1,,,Clear.\n")
    (tmp_path / "radiology_detail.csv").write_text("note_id,subject_id,field_name,field_value\n")
    expected = [("1-DS-1", "Dr.  , said\n_____"), ("1-RR-1", "Clear.")]
    assert rows_of(read(tmp_path))["documents"] == expected
    assert rows_of(read(tmp_path, categories=["radiology"]))["documents"] == expected[1:]
    assert "Dr. ___," in rows_of(read(tmp_path, placeholders="keep"))["documents"][0][1]
