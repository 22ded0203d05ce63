"""Archives, compression, and files that are not what they were taken for."""

import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from keblm_ray.errors import InputError
from keblm_ray.sources import FORMATS
from keblm_ray.sources.dictionaries import name_source
from keblm_ray.sources.reading.files import MAX_LINE, InputFile, find_files, one_file
from keblm_ray.sources.table import Table
from keblm_ray.store import Location
from tests.sources.readings import rows_of, workbook, zipped

ROWS = [(f"C{n}", f"name é {n}") for n in range(300)]
CSV = "".join(f"{id},{name}\n" for id, name in [("concept_id", "name"), *ROWS]).encode()


def parquet():
    ids, names = zip(*ROWS, strict=True)
    pq.write_table(pa.table({"concept_id": ids, "name": names}), content := io.BytesIO())
    return content.getvalue()


def as_zip(name, content):
    zipped(
        archive := io.BytesIO(), {f"release/{name}": content, "README": "", "__MACOSX/x.csv": ""}
    )
    return archive.getvalue()


PACKED = {
    "x.csv.xz": lzma.compress(CSV),
    "x.csv.bz2": bz2.compress(CSV),
    "x.ZIP": as_zip("x.csv", CSV),
    "gz.zip": as_zip("x.csv.gz", gzip.compress(CSV)),
    "parquet.zip": as_zip("x.parquet", parquet()),
    "xlsx.zip": as_zip("x.xlsx", workbook(one=[["concept_id", "name"], *map(list, ROWS)])),
}


@pytest.mark.parametrize("name", PACKED)
def test_a_packed_table_gives_its_rows_and_a_cut_one_an_error(tmp_path, name):
    (file := tmp_path / name).write_bytes(PACKED[name])
    for source in Table(path=str(file)), Table(path=str(tmp_path)), name_source(file):
        assert rows_of(source.read())["names"] == ROWS
    file.write_bytes(PACKED[name][:-40])
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        Table(path=str(file)).read()


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("r.zip", ["a/1.xml", "ab/2.xml"]),
        ("r.zip/a", ["a/1.xml"]),
        ("r.zip/*/2.*", ["ab/2.xml"]),
        ("r.zip/notes.txt", ["notes.txt"]),
        ("*.zip", ["a/1.xml", "ab/2.xml"]),
    ],
)
def test_a_path_leads_into_an_archive(tmp_path, path, expected):
    zipped(
        tmp_path / "r.zip", dict.fromkeys(["a/1.xml", "ab/2.xml", "a/._1.xml", "notes.txt"], "x")
    )
    found = find_files(f"{tmp_path}/{path}", [r".*\.xml"])
    assert [file.entry for file in found] == expected
    assert pickle.loads(pickle.dumps(found[0])).read_bytes() == b"x"  # As Ray sends it.


def test_an_archive_beside_its_unpacked_files_is_not_read_again(tmp_path):
    zipped(tmp_path / "r.zip", {"1.xml": ""})
    (tmp_path / "1.xml").touch()
    assert list(map(str, find_files(str(tmp_path), [r".*\.xml"]))) == [f"{tmp_path}/1.xml"]


def test_an_entrys_signature_follows_its_own_content(tmp_path):
    def signatures(**files):
        return [file.signature() for file in find_files(zipped(tmp_path / "r.zip", files), [".*"])]

    before, after = signatures(a="1", b="2"), signatures(a="1", b="3 ")
    assert (before[0] == after[0], before[1] == after[1]) == (True, False)
    with pytest.raises(InputError, match=r"holds several files. Give one, as in .*r\.zip/a"):
        one_file(Location.of(tmp_path / "r.zip"))


def test_a_damaged_or_locked_entry_is_an_error(tmp_path):
    with zipfile.ZipFile(file := tmp_path / "r.zip", "w") as archive:
        archive.writestr("x.csv", CSV)
    whole = file.read_bytes()
    flags = whole.index(b"PK\x01\x02") + 8
    locked = whole[:flags] + b"\x01" + whole[flags + 1 :]
    for content, message in (whole.replace(b"C17,", b"C71,"), "CRC"), (locked + b" ", "password"):
        file.write_bytes(content)
        with pytest.raises(InputError, match=message):
            Table(path=str(file)).read()


def test_a_line_of_exactly_the_limit_is_read(tmp_path):
    (file := tmp_path / "x").write_text(f"{'a' * MAX_LINE}\n{'a' * MAX_LINE}b\n")
    lines = InputFile(Location.of(file)).lines()
    assert len(next(lines)) == MAX_LINE + 1
    with pytest.raises(InputError, match="line 2: longer than"):
        next(lines)


def tar():
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("x.obo"))
    return content.getvalue()


XML = '<?xml version="1.0"?>\n<!DOCTYPE a [<!ENTITY b "c">\n]>\n<!-- Secret -->\n'


@pytest.mark.parametrize(
    ("format", "name", "content", "message"),
    [
        ("obo", "x.ttl", "# a\n@prefix a: <b> .", r"\.ttl files are not.*robot convert"),
        ("obo", "x.owl", "Prefix(:=<a>)\nOntology(", "no class of OWL.*robot convert"),
        (
            "obo",
            "x.owl",
            f'{XML}<Ontology xmlns="http://www.w3.org/2002/07/owl#"/>',
            "not an ontology in RDF/XML.*robot convert",
        ),
        ("obo", "x.nt", "<http://a> <http://b> <http://c> .", "robot convert"),
        ("obo", "x.json", '{"@context": {}}', "is not OBO Graph JSON"),
        ("obo", "x.obo.gz", "<!DOCTYPE html><p>Secret", "is a web page"),
        ("obo", "x.tar.gz", tar(), "tar files are not supported. Unpack"),
        ("obo", "x.obo", gzip.compress(b"[Term]"), "its name must say so, as with .gz"),
        ("obo", "x.obo", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("omop", "x.zip", "<html>Log in</html>", "is a web page"),
        (
            "pubmed",
            "x.xml",
            f"{XML}<pmc-articleset></pmc-articleset>",
            "is not PubMed's XML.*efetch",
        ),
        ("pubmed", "x.xml", f"{XML}<DescriptorRecordSet/>", "is not PubMed's XML"),
        ("pubmed", "x.xml", "<collection><source>a</source></collection>", "is not PubMed's XML"),
        ("pubmed", "x.ris", "TY  - JOUR", "ris files are not supported. Give PubMed's XML"),
        ("table", "x.xls", b"\xd0\xcf\x11\xe0\xa1\xb1", "Save it as .xlsx"),
        ("table", "x.csv", as_zip("a", ""), "its name must say so.*zip"),
        ("table", "x.pdf", "%PDF-1.7", "Give its text"),
        ("table", "x.db", "SQLite format 3\0", "Export its rows"),
        ("table", "x.csv", CSV.decode().encode("utf-16"), "the key encoding, .*utf-16"),
        ("text", "x.xlsx", workbook(one=[["Secret"]]), "is a table, not text"),
        ("umls", "x.txt", "id\teffectiveTime\tactive\tmoduleId", "is none of MRCONSO"),
        ("icd10cm", "x.xml", "<ICD10CM.index></ICD10CM.index>", "not ICD-10-CM's tabular list"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_a_file_that_we_do_not_read_gets_an_error_with_its_name(
    tmp_path, format, name, content, message
):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message) as raised:
        FORMATS[format](path=str(tmp_path / name)).read()
    assert name in str(raised.value)
    assert "Secret" not in str(raised.value)


def test_a_folder_of_such_files_says_so_too(tmp_path):
    (tmp_path / "saved.nbib").write_text("PMID- 1\n")
    for read in FORMATS["pubmed"](path=str(tmp_path)).read, lambda: name_source(tmp_path):
        with pytest.raises(InputError, match=r"saved\.nbib cannot be read.*Give PubMed's XML"):
            read()


def test_files_that_fit_and_are_passed_over_are_named(tmp_path, caplog):
    for name in "hp.obo", "hp.owl", "doid.owl":
        (tmp_path / name).touch()
    zipped(tmp_path / "more.zip", {"hp.obo": "", "go.obo": ""})
    assert [file.name for file in FORMATS["obo"](path=str(tmp_path)).files()] == ["hp.obo"]
    assert f"Passed over {tmp_path}/doid.owl, and 1 more" in caplog.text


def test_a_dictionarys_format_follows_its_content_and_keeps_its_own_keys(tmp_path):
    files = {
        "a/concept_synonym.csv": "concept_id,name\n1,a\n",
        "b/CONCEPT.csv": "concept_id\tconcept_name\tdomain_id\tvocabulary_id\n",
        "b/VOCABULARY.csv": "",
        "c/terms.tsv": "D1\ta\n",
        "c/README.txt": "hello, there\n",
    }
    for folder in "abc":
        zipped(tmp_path / f"{folder}.zip", {k: x for k, x in files.items() if k[0] == folder})
    (tmp_path / "CTD_2024").mkdir()
    (tmp_path / "CTD_2024/diseases.tsv").touch()
    assert name_source(tmp_path / "CTD_2024").format == "ctd"
    assert name_source(tmp_path / "a.zip").format == "table"
    assert name_source({"path": tmp_path / "b.zip", "quoting": True}).format == "omop"
    assert rows_of(name_source(tmp_path / "c.zip").read())["names"] == [("D1", "a")]
