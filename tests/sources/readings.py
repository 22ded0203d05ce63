"""Readings as plain rows, and tables as spreadsheets save them."""

import csv
import io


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
