"""What a file is, by its first bytes, so that a refusal can say what to give instead."""

import re
from typing import NamedTuple

PEEK = 4096


class Kind(NamedTuple):
    start: bytes
    """A pattern for its beginning."""
    description: str
    advice: str
    read_as: tuple[str, ...] = ()
    """The formats, or the endings of names, under which we do read it."""
    is_format: bool = False
    """Whether the first of those is a format of its own."""


def _xml(root: bytes) -> bytes:
    return rb"(?:<[?!](?:[^<>]*+>|[^<>]*+(?=<))[\]>\s]*+)*+<(?:" + root + rb")[\s>/]"


def _read_by(format: str, start: bytes, description: str, *others: str) -> Kind:
    return Kind(start, description, f"Read it with format: {format}.", (format, *others), True)


def _renamed(suffix: str, start: bytes, description: str) -> Kind:
    return Kind(start, description, f"End its name in {suffix}.", (suffix,))


_CONVERT = "Give its release as OBO, RDF/XML or OBO Graph JSON, or convert it with `robot convert`."
_PUBMED = "Give PubMed's XML, from efetch or the baseline files, or the abstracts as a table."
_UNPACK = "Unpack it, and give the folder."
_EXPORT = "Export its rows as CSV or Parquet, and read those with format: table."
_SAVE = "Save it as .xlsx without a password, or as CSV."

KINDS = (
    _read_by("obo", rb"format-version:|(?:[^\n]*+\n)*?\[Term\]", "an ontology in OBO"),
    _read_by("obo", _xml(rb"(?:\w+:)?RDF"), "an ontology in RDF/XML"),
    _read_by("obo", rb'\{\s*"graphs"\s*:', "an ontology in OBO Graph JSON", "table"),
    _read_by("pubmed", _xml(rb"Pubmed(?:Book)?ArticleSet|MedlineCitationSet"), "PubMed's XML"),
    _read_by("icd10cm", _xml(rb"ICD10CM\.tabular"), "ICD-10-CM's tabular list"),
    _read_by(
        "icd10cm",
        rb"(?:\d{5} )?[A-Z][\dA]\w(?=[\w ]{4} \S)\w* {2,}\S",
        "a list of ICD-10-CM's codes, in columns of fixed width",
    ),
    _read_by("snomed", rb"id\teffectiveTime\tactive\t", "a part of an RF2 release", "table"),
    _read_by(
        "omop",
        rb'(?i:"?concept_id\W+concept_name\W+domain_id\W+vocabulary_id\b)',
        "OMOP's table of concepts",
        "table",
    ),
    _read_by("umls", rb"C?\d+\|[A-Z]{3}\|(?:[^|\n]*\|){16}\r?(?:\n|$)", "a file of names in RRF"),
    _read_by("bioc", _xml(rb"collection") + rb"\s*<source", "a task's corpus in BioC"),
    _read_by("bioc", rb'[\[{].*"passages"\s*:\s*\[', "a task's corpus in BioC", "table"),
    _read_by("pubtator", rb"\d+\|t\|", "a task's corpus in PubTator", "text"),
    _read_by("brat", rb"T\d+\t\S+ \d+ \d+[\t;]", "a task's annotations in brat"),
    Kind(rb"PMID- \d", "PubMed's export for citation managers (MEDLINE, or nbib)", _PUBMED),
    Kind(rb"TY  - ", "a list of citations in RIS", _PUBMED),
    Kind(_xml(rb"article|pmc-articleset"), "full text in JATS, as from PubMed Central", _PUBMED),
    Kind(_xml(rb"eSearchResult|eSummaryResult"), "a search result without abstracts", _PUBMED),
    Kind(_xml(rb"(?:owl:)?Ontology"), "an ontology in OWL/XML, not in RDF/XML", _CONVERT),
    Kind(
        rb"(?:#[^\n]*+\s*+)*+(?:Prefix ?\( ?\w*: ?=|Ontology ?\(\s*<)",
        "OWL in functional syntax",
        _CONVERT,
    ),
    Kind(rb"(?:#[^\n]*+\s*+)*+Prefix: \w*: <", "OWL in Manchester syntax", _CONVERT),
    Kind(rb"(?:#[^\n]*+\s*+)*+(?:@prefix|@base|PREFIX) +(?:\S*: *)?<", "RDF in Turtle", _CONVERT),
    Kind(rb"(?:<\w+:[^\s>]+>|_:\w+) <\w+:[^\s>]+> ", "RDF in N-Triples", _CONVERT),
    Kind(rb'[\[\s]*\{\s*"@(?:context|graph|id)"', "RDF in JSON-LD", _CONVERT, ("table",)),
    Kind(
        _xml(rb"(?:Descriptor|Supplemental|Qualifier)RecordSet") + rb"|\*NEWRECORD",
        "MeSH in one of NLM's own formats",
        "Give UMLS with vocabularies: [MSH], or CTD's diseases or chemicals.",
    ),
    Kind(
        _xml(rb"ICD10CM\.index|ICD10PCS\.\w+|ClaML"),
        "a file about ICD that is not ICD-10-CM's tabular list",
        "Give that list, or the codes and their names as a table.",
    ),
    Kind(
        rb'\{.*"resourceType"\s*:\s*"(?:CodeSystem|ValueSet)"',
        "a FHIR resource",
        "Read a flat list of concepts with format: table, root: concept and columns: "
        "{concept_id: code, name: display}.",
        ("table",),
    ),
    Kind(
        rb"(?i:<!DOCTYPE html|<html)",
        "a web page, as a failed download or a login leaves it",
        "Download the file itself.",
    ),
    Kind(rb"version https://git-lfs", "a pointer of Git LFS", "Fetch it with `git lfs pull`."),
    Kind(rb"%PDF-", "a PDF", "Give its text or its table."),
    Kind(rb"\xd0\xcf\x11\xe0", "an Office file in the old format, or with a password", _SAVE),
    Kind(rb"PK\x03\x04.{26}mimetypeapplication/vnd\.oasis", "an OpenDocument file", _SAVE),
    Kind(
        rb"PK\x03\x04",
        "a zip archive or an Office file",
        "An archive's name must end in .zip, and a workbook's in .xlsx. Unpack an archive that "
        "lies in another.",
        (".zip", ".xlsx", ".xlsm"),
    ),
    Kind(rb"(?=.{257}ustar(?:\0|  \0))", "a tar archive", _UNPACK),
    Kind(rb"7z\xbc\xaf|Rar!\x1a", "a 7z or RAR archive", _UNPACK),
    Kind(rb"SQLite format 3|.{8}DUCK.\0|PGDMP\x01", "a database", _EXPORT),
    Kind(rb"\x80[\x02-\x05]|RD[AX]\d\n|X\n\x00", "a pickle, or an object saved by R", _EXPORT),
    Kind(rb"ARROW1\0", "a table in Arrow's own format", _EXPORT),
    _renamed(".parquet", rb"PAR1[\x15\x19]", "a table in Parquet"),
    _renamed(".gz", rb"\x1f\x8b", "compressed with gzip"),
    _renamed(".xz", rb"\xfd7zXZ", "compressed with xz"),
    _renamed(".bz2", rb"BZh\d1AY", "compressed with bzip2"),
    _renamed(".zst", rb"\x28\xb5\x2f\xfd", "compressed with Zstandard"),
)


def recognise(start: bytes) -> Kind | None:
    return next((kind for kind in KINDS if re.match(kind.start, start, re.DOTALL)), None)
