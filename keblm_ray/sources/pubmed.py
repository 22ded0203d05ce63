"""PubMed's XML: baseline and update files, efetch output and book records."""

from collections.abc import Iterator
from typing import Literal

from lxml import etree

from keblm_ray.errors import InputError
from keblm_ray.sources.base import Source
from keblm_ray.sources.lines import line_error
from keblm_ray.sources.tables import Reading, TableBuilder
from keblm_ray.storage import Location

ROOTS = ("PubmedArticleSet", "PubmedBookArticleSet", "MedlineCitationSet")
RECORDS = ("MedlineCitation", "BookDocument")
DELETIONS = ("DeleteCitation", "DeleteDocument")


class Pubmed(Source):
    tables = ("documents",)

    format: Literal["pubmed"] = "pubmed"

    def read(self) -> Reading:
        file, builder = self.file, TableBuilder(self.tables)
        latest: dict[str, tuple[int, str | None]] = {}
        for entry in _entries(file):
            if entry.tag in DELETIONS:
                for pmid in entry.iterchildren("PMID"):
                    if latest.pop(_text(file, pmid), None):
                        builder.drop("deleted")
                continue
            id, version = _identity(file, entry)
            if id in latest:
                builder.drop("another version is later")
            if version >= latest.get(id, (0, None))[0]:
                latest[id] = version, _document(file, entry)

        for id, (_, text) in latest.items():
            if text:
                builder.add("documents", id, text)
            else:
                builder.drop("no abstract")
        return builder.finish()


def _entries(file: Location) -> Iterator[etree._Element]:
    """Each record and each list of deletions. Only one is in memory at a time."""
    try:
        with file.filesystem.open_input_stream(file.path, compression="detect") as stream:
            parser = etree.iterparse(
                stream,
                tag=RECORDS + DELETIONS,
                load_dtd=False,
                resolve_entities=False,
                no_network=True,
                remove_comments=True,
                remove_pis=True,
            )
            for _, entry in parser:
                yield entry
                for passed in (entry, entry.getparent()):
                    while passed is not None and passed.getprevious() is not None:
                        del passed.getparent()[0]
    except etree.XMLSyntaxError as error:
        problem = "the XML is malformed or cut short"  # lxml's own message may quote the text.
        raise line_error(file, max(error.lineno or 0, 1), problem) from None
    except OSError as error:
        raise InputError(f"{file} cannot be read to its end: {error}") from None
    if parser.root.tag not in ROOTS:
        raise InputError(f"{file} is not PubMed's XML: its root is none of {', '.join(ROOTS)}.")


def _identity(file: Location, record: etree._Element) -> tuple[str, int]:
    pmid = record.find("PMID")
    if pmid is None or not (id := _text(file, pmid)):
        raise line_error(file, record.sourceline, "a record has no PMID")
    if not (version := pmid.get("Version", "1")).isdecimal():
        raise line_error(file, pmid.sourceline, "the PMID's Version is not a number")
    return id, int(version)


def _document(file: Location, record: etree._Element) -> str | None:
    """The title and the whole abstract. A book has its own title only where it is no chapter."""
    article = record.find("Article") if record.tag == "MedlineCitation" else record
    if article is None:
        return None
    abstract = [_text(file, part) for part in article.iterfind("Abstract/AbstractText")]
    if not any(abstract):
        return None
    titles = article.findall("ArticleTitle") or article.findall("Book/BookTitle")
    return " ".join(filter(None, [*(_text(file, title) for title in titles), *abstract]))


def _text(file: Location, element: etree._Element) -> str:
    """With the text inside inline markup, and single spaces."""
    if len(element) and next(element.iter(etree.Entity), None) is not None:
        raise line_error(file, element.sourceline, "an entity is used, and none are loaded")
    return " ".join("".join(element.itertext()).split())
