"""What a workbook stores otherwise than it shows it."""

import io
import zipfile

import openpyxl
import pytest
import xlsxwriter

from keblm_ray.errors import InputError
from keblm_ray.sources.reading.workbooks import write_workbook
from keblm_ray.sources.table import Table
from tests.sources.readings import rows_of, zipped


def names(file):
    return rows_of(Table(path=str(file)).read())["names"]


def by_openpyxl(file, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(file)


def by_xlsxwriter(file, rows):
    with xlsxwriter.Workbook(file) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)


@pytest.mark.parametrize("write", [by_openpyxl, by_xlsxwriter])
def test_a_formula_without_a_value_is_refused_where_it_is_read(tmp_path, write):
    file, header = tmp_path / "x.xlsx", ["concept_id", "name", "total"]
    write(file, [header, ["C1", "fever", "=1+1"]])
    assert names(file) == [("C1", "fever")]
    write(file, [header, ["C1", "fever"], [None, '=LOWER("COUGH")']])
    with pytest.raises(InputError, match="row 3: cell B3 has a formula without a saved value"):
        names(file)


def test_a_calculated_formula_gives_its_value_even_if_that_is_zero_or_empty(tmp_path):
    by_openpyxl(file := tmp_path / "x.xlsx", [["concept_id", "name"], ["=1-1", "a"], [1, '=""']])
    with zipfile.ZipFile(file) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    parts["xl/workbook.xml"] = parts["xl/workbook.xml"].replace('fullCalcOnLoad="1"', "")
    sheet = parts["xl/worksheets/sheet1.xml"].replace("1-1</f><v></v>", "1-1</f><v>0</v>")
    parts["xl/worksheets/sheet1.xml"] = sheet.replace('<c r="B3">', '<c r="B3" t="str">')
    assert names(zipped(file, parts)) == [("0", "a")]


def test_an_id_that_is_merged_over_its_names_belongs_to_each(tmp_path):
    with xlsxwriter.Workbook(file := tmp_path / "x.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.merge_range("A1:A2", "concept_id")
        sheet.merge_range("B1:B2", "name")
        sheet.merge_range("A3:A5", "C1")
        sheet.write_column("B3", ["fever", "pyrexia", "hot", "stray", "cough"])
        sheet.write("A7", "C2")
    assert names(file) == [("C1", "fever"), ("C1", "pyrexia"), ("C1", "hot"), ("C2", "cough")]


@pytest.mark.filterwarnings("error")
def test_a_character_that_no_workbook_holds_is_named_with_its_cell():
    with pytest.raises(InputError, match=r"cell B2 would have the character U\+FFFF"):
        write_workbook([["id", "complaint"], ["1", "pain \uffff"]], io.BytesIO())
