"""Input past a stated limit is refused quickly, in a process whose memory is capped."""

import bz2
import gzip
import json
import subprocess
import sys
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.sources.readings import workbook, zipped

READ_UNDER_A_CAP = """
import json, resource, sys, time
import openpyxl, psutil, pyarrow
from keblm_ray.errors import InputError
from keblm_ray.inference.text_files import TextFiles
from keblm_ray.inference.texts import Columns, TextReader, read_standard_input
from keblm_ray.sources import FORMATS
from keblm_ray.sources.dictionaries import name_source
from keblm_ray.store import Location

def read(kind, path):
    if kind == "input":
        list(read_standard_input())
    elif kind in ("texts", "pairs"):
        reader = TextReader(Columns([], None), are_pairs=kind == "pairs")
        TextFiles.find(Location.of(path)).checked_rows(reader)
    else:
        (name_source(path) if kind == "names" else FORMATS[kind](path=path)).read()

pyarrow.set_memory_pool(pyarrow.system_memory_pool())  # The others reserve gigabytes unused.
pyarrow.array([])  # Its first array imports pandas.
cap = psutil.Process().memory_info().vms + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for kind, path in json.loads(sys.argv[1]):
    began, message = time.process_time(), "It was read."
    try:
        read(kind, path)
    except (InputError, MemoryError) as error:
        message = f"{type(error).__name__}: {error}"
    print(json.dumps([message, time.process_time() - began]))
"""
LONG_LINE, TOO_DENSE = "line 1: longer than 1,000,000", "unpacks to over 200 times its size"
CASES = [
    ("input", "", f"Standard input, {LONG_LINE}"),
    *((kind, "line.txt.gz", LONG_LINE) for kind in ("texts", "pairs", "names", "text", "obo")),
    *((kind, "line.csv.bz2", LONG_LINE) for kind in ("texts", "table", "ctd", "omop", "snomed")),
    *((kind, "line.jsonl.gz", LONG_LINE) for kind in ("texts", "table")),
    *((kind, "notes", "too long for one document") for kind in ("texts", "text")),
    *((kind, "line.json.gz", TOO_DENSE) for kind in ("texts", "table", "obo")),
    ("texts", "line.xml.gz", "line 1: the XML is malformed"),
    ("texts", "line.parquet.gz", TOO_DENSE),
    ("names", "line.xlsx.gz", TOO_DENSE),
    ("texts", "row.csv.gz", "line 2: this row has over 4,000,000"),
    ("texts", "wide.csv.gz", "at most 16,384 columns"),
    ("texts", "dense.parquet", TOO_DENSE),
    ("texts", "repeated.parquet", "row 1: text has over 1,000,000"),
    ("names", "far_row.xlsx", "row 2000000000: a sheet has at most 1,048,576 rows"),
    ("names", "far_column.xlsx", "row 2: a sheet has at most 16,384 columns"),
    ("names", "long_cell.xlsx", "cell B2 has over 1,000,000"),
    ("names", "strings.xlsx", TOO_DENSE),
]


def changed_workbook(file, old, new):
    file.write_bytes(workbook(a=[["concept_id", "name"], ["C1", "fever"]]))
    with zipfile.ZipFile(file) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    zipped(file, {name: part.replace(old, new) for name, part in parts.items()})


def write_inputs(folder):
    words = b"a " * (1 << 19)
    for suffix in ("txt", "jsonl", "json", "xml", "parquet", "xlsx"):  # Each unpacks to 4 GB.
        (folder / f"line.{suffix}.gz").write_bytes(gzip.compress(words) * 4096)
    (folder / "line.csv.bz2").write_bytes(bz2.compress(words) * 4096)
    (folder / "notes").mkdir()
    (folder / "notes/a.txt.gz").write_bytes(gzip.compress(b"a note\n" * 150_000) * 4096)
    cells = gzip.compress(b'","' + b"a" * 500_000 + b"\n")
    (folder / "row.csv.gz").write_bytes(gzip.compress(b'id,text\n1,"\n') + cells * 4096)
    commas = gzip.compress(b"," * 900_000 + b"\n")
    (folder / "wide.csv.gz").write_bytes(gzip.compress(b"text") + commas * 4096)
    pq.write_table(
        pa.table({"text": ["a" * 70_000_000]}), folder / "dense.parquet", compression="zstd"
    )
    repeated = pa.DictionaryArray.from_arrays([0] * 5000, ["a " * 2_000_000])
    options = {"store_schema": False, "dictionary_pagesize_limit": 1 << 30}
    pq.write_table(pa.table({"text": repeated}), folder / "repeated.parquet", **options)
    changed_workbook(folder / "far_row.xlsx", '<row r="2"', '<row r="2000000000"')
    changed_workbook(folder / "far_column.xlsx", '<c r="B2"', '<c r="ZZZ2"')
    changed_workbook(folder / "long_cell.xlsx", "fever", "a " * 1_000_000)
    changed_workbook(folder / "strings.xlsx", "</sst>", "<si><t>a</t></si>" * 10**6 + "</sst>")


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce RLIMIT_AS.")
def test_each_reader_refuses_what_is_past_a_limit(tmp_path):
    write_inputs(tmp_path)
    cases = json.dumps([(kind, str(tmp_path / name)) for kind, name, _ in CASES])
    with (tmp_path / "endless").open("w+b") as line:
        line.truncate(8 << 30)
        command = [sys.executable, "-c", READ_UNDER_A_CAP, cases]
        done = subprocess.run(command, stdin=line, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    results = map(json.loads, done.stdout.splitlines())
    wrong = [
        (kind, name, message, seconds)
        for (kind, name, expected), (message, seconds) in zip(CASES, results, strict=True)
        if expected not in message or seconds > 5
    ]
    assert wrong == []
