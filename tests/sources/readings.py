"""Readings as plain rows, and tables as spreadsheets save them."""

import csv
import io
import zipfile

import xlsxwriter


def rows_of(reading):
    return {name: [tuple(r.values()) for r in t.to_pylist()] for name, t in reading.tables.items()}


def saved_by_a_spreadsheet(rng, header, rows):
    """Another separator, letter case and order of columns, with blank rows and a title."""
    case = rng.choice([str.upper, str.lower, str.title, lambda name: name.replace("_", " ")])
    order = rng.sample(range(len(header)), len(header))
    lines = [[line[column] for column in order] for line in [list(map(case, header)), *rows]]
    for blank in ([], [""] * len(header)):
        lines.insert(rng.randrange(len(lines) + 1), blank)
    csv.writer(
        saved := io.StringIO(),
        delimiter=rng.choice("\t,;|"),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        lineterminator=rng.choice(["\n", "\r\n"]),
    ).writerows([["Our export, in full"], *lines])
    return (rng.choice(["", "\ufeff"]) + saved.getvalue()).encode()


def zipped(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return str(path)


def workbook(**sheets):
    """By another library than the one that reads it. A pair is a value and its number format."""
    options = {"strings_to_formulas": False, "strings_to_urls": False, "in_memory": True}
    with xlsxwriter.Workbook(content := io.BytesIO(), options) as book:
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            for row, cells in enumerate(rows):
                for column, cell in enumerate(cells):
                    value, format = cell if isinstance(cell, tuple) else (cell, "General")
                    sheet.write(row, column, value, book.add_format({"num_format": format}))
    return content.getvalue()
