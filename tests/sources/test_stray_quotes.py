"""Rows between two stray quotation marks, against notes that really have several lines."""

import csv
import io
import random

import pytest

from keblm_ray.errors import InputError
from keblm_ray.inference.texts import Columns, TextReader
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.sources.table import Table
from keblm_ray.store import Location

STRAY = [
    'id,text\n1,"He is 5 ft 2 and has cancer\n2,She has deafness\n3,Height 62"\n4,Well\n',
    'id,text\r\n1,"Fever\r\n2,62-year-old man, 5\'11"\r\n',
    'id,text\r1,"Fever\r2,Cough"\r',
    'id;text\nA-17;"Fieber\nB-2;Husten, 62"\n',
    'id\ttext\n1\t"Fever\n2\tCough"\n',
    'id|text\n1|"Fever\n\n2|Cough"\n',
    'id,text\nalice,"Fever\nbob,Cough"\n',
    'id,text\n1,"Fever, cough\n2,Pain, left, sharp\n3,Wound of 2"\n',
    'id,text\n1,"\n2,"\n',
    'id,text\n1,"Fever\n2,Cough\n3\n4,Rash"\n',
    'id, text\n1, "Fever\n2, Cough"\n',
    'text,id\n"Fever,1\nCough",2\n',
    'id,text,seen\n1,"Fever,2020-01-02 10:00\n2,Cough,\n3,Wound of 2",2020-01-04 09:00\n',
    'id,text,size\n1,"Fever,small\n2,Wound,2"\n',
    'id,sex,ward,text\n1,M,ICU,"Fever\n2,F,3b,Cough"\n',
    'id,name,text\n1,"Bud,Fever\n2,Tex",Cough\n',
    'text\n"He has cancer\nShe has deafness\nHeight 62"\nWell\n',
    'text\n"He has cancer\nShe has deafness\nHeight 62"\n"Well, today"\n',
]
NOTES = [
    "two\nlines",
    "Assessment\nstable, improving",
    "Plan:\n1, aspirin\n2, statin",
    "Labs\nNa,140\nK,4.1",
    "Gave heparin\n5,000 units",
    "HPI: 62 y/o, male\r\n\r\nMeds: aspirin, statin\r\nAllergies: none, known",
    "Vitals\nBP\t120/80\nHR\t72",
    'He said "no", twice.\nHeight 62"',
    "Seen\nJan 5, 2020",
    "ends with a break\n",
    "\nstarts with one",
    "Befund\nFieber; Husten",
]


def texts_of(file):
    rows = TextReader(Columns([], None), "line").rows(InputFile(Location.of(file)), "")
    return [row.texts[0] for row in rows]


@pytest.mark.parametrize("content", STRAY)
def test_merged_rows_are_refused_with_their_line(tmp_path, content):
    (file := tmp_path / "x.csv").write_bytes(content.encode())
    with pytest.raises(InputError, match="line 2: a quotation mark is not closed"):
        texts_of(file)
    if "id" in content:
        with pytest.raises(InputError, match="line 2: a quotation mark is not closed"):
            Table(path=str(file), columns={"doc_id": "id"}).read()


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("titles", ["text", "id text", "text id", "id seen text", "id text seen"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_notes_of_several_lines_are_read(tmp_path, delimiter, titles, quoting):
    notes = [note for note in NOTES if not (titles == "text id" and delimiter in note)]
    dialect = {"delimiter": "," if titles == "text" else delimiter, "quoting": quoting}
    writer = csv.DictWriter(
        saved := io.StringIO(), titles.split(), extrasaction="ignore", **dialect
    )
    writer.writeheader()
    writer.writerows({"id": id, "seen": "2020-01-02", "text": x} for id, x in enumerate(notes))
    (file := tmp_path / "x.csv").write_bytes(saved.getvalue().encode())
    assert texts_of(file) == notes


@pytest.mark.parametrize("seed", range(40))
def test_two_marks_anywhere_never_merge_rows(tmp_path, seed):
    rng = random.Random(seed)
    delimiter, titles = rng.choice(",;\t|"), ["id", "text", "seen", "ward"][: rng.randint(2, 4)]
    rng.shuffle(titles)
    words = ["fever", "no", "cough", "5 mg", "left", "x2", "b.i.d."]
    rows = [
        {"id": f"p{id}", "seen": f"{id}/1/20", "ward": rng.choice(["ICU", "3b", ""])}
        | {"text": " ".join(rng.choices(words, k=rng.randint(1, 9)))}
        for id in range(1, 12)
    ]
    opens, closes = sorted(rng.sample(range(len(rows)), 2))
    rows[opens]["text"] = '"' + rows[opens]["text"]
    rows[closes]["text"] += '"'
    lines = [titles, *([row[title] for title in titles] for row in rows)]
    (file := tmp_path / "x.csv").write_text("".join(delimiter.join(x) + "\n" for x in lines))
    with pytest.raises(InputError, match=f"line {opens + 2}: .* to line {closes + 2}"):
        texts_of(file)


def test_the_rest_of_an_unquoted_note_is_not_a_row(tmp_path):
    (file := tmp_path / "x.csv").write_text("id,text\n1,He has colorectal\ncancer\n")
    with pytest.raises(InputError, match="line 3: 1 cells, but the header has 2"):
        texts_of(file)


def test_the_only_text_of_several_lines_in_one_column_is_named(tmp_path, caplog):
    (file := tmp_path / "x.csv").write_text('text\n"Fever\nCough"\n"Rash\nPain"\n')
    assert (texts_of(file), caplog.text) == (["Fever\nCough", "Rash\nPain"], "")
    file.write_text('text\nWell\n"Fever\nCough"\nRash\n')
    assert texts_of(file) == ["Well", "Fever\nCough", "Rash"]
    assert "lines 3 to 4 are quoted" in caplog.text
