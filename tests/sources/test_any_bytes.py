"""Whatever happens to a sound file, its reader gives rows or an `InputError`."""

import gzip
import json
import lzma
import os
import random
import re
from functools import partial

import pytest

from keblm_ray.errors import InputError
from keblm_ray.sources import FORMATS
from keblm_ray.sources.dictionaries import name_source
from keblm_ray.sources.reading.records import NO_KEYS
from keblm_ray.tasks.formats import SplitFiles, passages, records
from keblm_ray.tasks.formats.documents import DOCUMENTS
from tests.sources import test_containers as containers
from tests.sources import (
    test_hpoa,
    test_icd10cm,
    test_obo,
    test_omop,
    test_pubmed,
    test_sheets,
    test_snomed,
    test_umls,
)
from tests.sources import test_ontology_forms as forms
from tests.sources.readings import workbook
from tests.tasks import test_documents, test_exports

TRIALS = int(os.environ.get("KEBLM_TEST_TRIALS", 60))
PIECES = [
    *(
        b"\n",
        b"\r",
        b"\t",
        b",",
        b"|",
        b'"',
        b"\\",
        b"\0",
        b"\xff",
        b"-1",
        b"9" * 5000,
        b"[]",
        b"{}",
    ),
    *(b"null", b"true", b"<a/>", b"&a;", b"\\ud800", "²٣\x85".encode(), b" ", b"", b"0", b"1.5"),
]


def source(format, **keys):
    return lambda path: FORMATS[format](path=path, **keys).read()


def dictionary(name, **keys):
    return lambda path: name_source({"path": f"{path}/{name}", **keys}).read()


def task(read, **arguments):
    return lambda path: list(read(SplitFiles(path), **arguments))


def sheet(name):
    format, rows, _ = test_sheets.SHEETS[name]
    return source(format), {f"{name}{'_to_' * (format == 'msi')}.tsv": test_sheets.tsv(rows)}


TERMS, CORPUS = forms.random_terms(0)[:4], test_documents.random_corpus(0)
RRF = {f"{name}.RRF": "".join(lines) for name, lines in test_umls.FILES.items()}
NESTED = [{"id": "1", "n": [{"v": "a"}], "on": True}, {"id": 2, "n": None}]
NESTED_KEYS = {"columns": {"concept_id": "id", "name": "n.v"}, "unless": {"on": False}}
BY_POSITION = {"columns": {"concept_id": 1, "name": 2}}
QUESTION = {"QUESTION": "q", "CONTEXTS": ["a"], "final_decision": "yes"}
CITATIONS = (
    test_pubmed.article(1, "T", "10<sup>9</sup>"),
    "<DeleteCitation><PMID>2</PMID></DeleteCitation>",
)
NOT_READ = re.compile("Stated")
SOURCES = {
    "obo": (source("obo"), {"x.obo": test_obo.CLEAN}),
    "owl": (source("obo"), {"x.owl": forms.FORMS["flat.owl"](TERMS)}),
    "graph": (source("obo"), {"x.json": forms.as_json(TERMS)}),
    "pubmed": (source("pubmed"), {"x.xml": test_pubmed.articles(*CITATIONS)}),
    "umls": (source("umls"), RRF),
    "codes": (dictionary("MRCONSO.RRF", ids="code"), {"MRCONSO.RRF": RRF["MRCONSO.RRF"]}),
    "omop": (source("omop", standard=True), test_omop.athena()),
    "snapshot": (source("snomed"), test_snomed.release("Snapshot")),
    "full": (source("snomed"), test_snomed.release("Full")),
    "tabular": (source("icd10cm"), {"tabular.xml": test_icd10cm.TABULAR}),
    "order": (source("icd10cm"), {"order.txt": test_icd10cm.order_file(test_icd10cm.CODES)}),
    "hpoa": (source("hpoa"), {"x.hpoa": test_hpoa.CLEAN}),
    **{name: sheet(name) for name in ("diseases", "molecules", "targets")},
    "mimic": (
        source("mimic-notes"),
        {"NOTEEVENTS.csv": 'ROW_ID,CATEGORY,ISERROR,TEXT\n1,a,,"b\nc"'},
    ),
    "text": (source("text", document="paragraph"), {"x.txt.xz": lzma.compress(b"a\n\nb")}),
    "csv": (source("table"), {"x.csv": 'concept_id,name,text\n1,"a, b","c\nd"\n2,e,\n'}),
    "gzip": (source("table"), {"x.csv.gz": gzip.compress(containers.CSV)}),
    "zip": (source("table"), {"x.zip": containers.PACKED["x.ZIP"]}),
    "parquet": (source("table"), {"x.parquet": containers.parquet()}),
    "xlsx": (source("table"), {"x.xlsx": workbook(a=[["concept_id", "name"], [1, "a"]])}),
    "json": (source("table", **NESTED_KEYS), {"x.json": json.dumps(NESTED)}),
    "jsonl": (source("table", **NESTED_KEYS), {"x.jsonl": "\n".join(map(json.dumps, NESTED))}),
    "positions": (source("table", **BY_POSITION), {"x.tsv": '1\t"a"\n2\tb\n'}),
    "two-column": (dictionary("x.txt"), {"x.txt": "Ours\nID,Name\nD1,a\nD2,b\n"}),
    "biosyn names": (dictionary("x.txt"), {"x.txt": "D1||a|b\n"}),
}
READERS = {
    **SOURCES,
    "biosyn": (task(records.read_biosyn), {"7.concept": "7||0|9||T||a|b||D1+D2\n"}),
    "conll": (task(passages.read_conll, columns={}), {"x.txt": "# a\n1 a O\n2 b B-T\n\n1 c O"}),
    "pairs": (
        task(records.read_pairs, columns={}, keys=NO_KEYS),
        {"x.tsv": 'sentence1\tsentence2\tlabel\n"a\tb\tc\nd\te\tf\n'},
    ),
    "pubmedqa": (
        task(partial(records.read_pubmedqa, is_test=True)),
        {"ori_pqal.json": json.dumps({"1": QUESTION}), "test_ground_truth.json": '{"1": "yes"}'},
    ),
    "i2b2-2010": (
        task(passages.read_i2b2_2010),
        {"txt/1.txt": "a b", "concept/1.con": 'c="b" 1:1 1:1||t="T"'},
    ),
    "i2b2-2012": (
        task(passages.read_i2b2_2012),
        {"1.xml": '<a><TEXT>a b</TEXT><TAGS><EVENT start="0" end="1" type="T"/></TAGS></a>'},
    ),
    **{
        name: (task(DOCUMENTS["spans"]), {"x.json": write(test_exports.random_texts(0))})
        for name, write in test_exports.FORMS.items()
        if "," not in name
    },
    "usagi": (task(records.read_mentions, columns={}, keys=NO_KEYS), {"x.csv": test_exports.SAVED}),
    **{
        write.__name__: (task(DOCUMENTS[format]), write(CORPUS))
        for format, write in test_documents.FORMS
        if write.__name__.startswith("as_")
    },
}


def damaged(content, rng):
    if rng.random() < 0.05:
        return rng.randbytes(rng.choice([0, 1, 300]))
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(content) + 1)
        # A whole value is replaced too, since most other changes stop at the syntax.
        values = list(re.finditer(rng.choice([rb"\w+", rb'"[^"]*"', rb"[^\n]+"]), content))
        start, end = rng.choice(values).span() if values else (at, at)
        content = rng.choice(
            [
                content[:at],
                content[:at] + rng.randbytes(1) + content[at + 1 :],
                content[:at] + rng.choice(PIECES) + content[at:],
                content[:at] + content[start:end] + content[at:],
                *[content[:start] + rng.choice(PIECES) + content[end:]] * 3,
            ]
        )
    return content


def write_sound(folder, files):
    sound = {
        folder / path: content if isinstance(content, bytes) else content.encode()
        for path, content in files.items()
    }
    for file, content in sound.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    return sound


PAGE = b'<html lang="en">\n<h1>Secret, not\tfound</h1>\n<p>Go back, or\tlog in</p>\n</html>\n'
NO_DATA = {
    PAGE: "is a web page",
    b"\xef\xbb\xbf\r\n<!DOCTYPE html>" + PAGE.replace(b"\n", b""): "is a web page",
    b'<?xml version="1.0"?>\n<!-- a -->\n' + PAGE: "is a web page",
    b"": "is empty",
    b"\n": "is empty",
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_web_page_or_an_empty_file_is_refused_as_such(tmp_path, name):
    read, files = SOURCES[name]
    sound = write_sound(tmp_path, files)
    for file in set(sound) - {tmp_path / path for path in files if NOT_READ.search(path)}:
        for content, message in NO_DATA.items():
            if (name, message) == ("text", "is empty"):  # That is a blank note.
                continue
            file.write_bytes(content)
            with pytest.raises(InputError, match=f"{re.escape(file.name)} {message}") as raised:
                read(str(tmp_path))
            assert "Secret" not in str(raised.value)
        file.write_bytes(sound[file])


@pytest.mark.parametrize("name", READERS)
def test_any_bytes_give_rows_or_an_input_error(tmp_path, name):
    rng, (read, files) = random.Random(name), READERS[name]
    sound = write_sound(tmp_path, files)
    assert read(str(tmp_path))
    refused = 0
    for _ in range(TRIALS):
        file = rng.choice(list(sound))
        file.write_bytes(damaged(sound[file], rng))
        try:
            read(str(tmp_path))
        except InputError:
            refused += 1
        file.write_bytes(sound[file])
    assert refused
