"""PubMed's XML: baseline and update files, efetch output and book records."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from lxml import etree

from keblm_ray.config.settings import Name
from keblm_ray.errors import InputError
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.files import line_error, open_plain
from keblm_ray.sources.tables import SCHEMAS, RawRows, Tables, Tally, first_of_each
from keblm_ray.store import Location

ROOTS = ("PubmedArticleSet", "PubmedBookArticleSet", "MedlineCitationSet")
RECORDS = ("MedlineCitation", "BookDocument")
DELETIONS = ("DeleteCitation", "DeleteDocument")
DELETED = -1
"""In place of a version."""

BLOCK = 64 << 10
MAX_RECORD = 32 << 20
"""Bytes. A citation with five thousand authors has a few million."""


class Pubmed(Source):
    tables = ("documents",)
    file_names = r".*\.xml"
    terms = "Courtesy of NLM. An abstract may be its publisher's copyright."
    raw = {"citations": SCHEMAS["documents"].append(pa.field("version", pa.int32()))}  # noqa: RUF012

    format: Literal["pubmed"] = "pubmed"
    namespace: Name = "pubmed"

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        for entry in _entries(file):
            if entry.tag in DELETIONS:
                for pmid in entry.iterchildren("PMID"):
                    rows.add("citations", _text(file, pmid), None, DELETED)
            else:
                id, version = _identity(file, entry)
                rows.tally.records += 1
                # Even without an abstract, it replaces an earlier version that had one.
                rows.add("citations", id, _document(file, entry), version)

    def settle(self, raw: Tables, tally: Tally) -> Tables:
        """Of what follows a PMID's last deletion, the last of its highest version."""
        entries = raw["citations"]
        place, version = np.arange(len(entries)), entries["version"].to_numpy()
        pmid = pc.index_in(entries["doc_id"], entries["doc_id"].unique()).to_numpy()
        deleted_at = np.full(len(entries), -1)
        np.maximum.at(deleted_at, pmid[version == DELETED], place[version == DELETED])

        events = pa.table({"place": place, "pmid": pmid, "version": version})
        events = events.filter(version != DELETED)
        live = tally.keep(events, (place > deleted_at[pmid])[version != DELETED], "deleted")
        newest_first = live.sort_by([("version", "descending"), ("place", "descending")])
        latest = first_of_each(newest_first, ["pmid"])
        tally.drop("another version is later", len(live) - len(latest))
        documents = entries.drop_columns("version").take(np.sort(latest["place"].to_numpy()))
        return {"documents": tally.keep(documents, documents["text"].is_valid(), "no abstract")}


def _entries(file: Location) -> Iterator[etree._Element]:
    """Each record and each list of deletions. Only a few are in memory at a time."""
    # Not `collect_ids=False`: with it, lxml 6.2 loads the DTD whatever `load_dtd` says.
    parser = etree.XMLPullParser(
        tag=RECORDS + DELETIONS,
        load_dtd=False,
        resolve_entities=False,
        no_network=True,
        remove_comments=True,
        remove_pis=True,
    )
    pending = line = 0
    try:
        with open_plain(file) as stream:
            while block := stream.read(BLOCK):
                parser.feed(block)
                pending += len(block)
                for _, entry in parser.read_events():
                    pending, line = 0, entry.sourceline
                    yield entry
                    for passed in (entry, entry.getparent()):
                        while passed is not None and passed.getprevious() is not None:
                            del passed.getparent()[0]
                if pending > MAX_RECORD:
                    raise InputError(
                        f"{file} is not PubMed's XML: {MAX_RECORD >> 20} MB of it hold no "
                        "whole citation."
                    )
        root = parser.close()
    except etree.XMLSyntaxError as error:
        # lxml's own message may quote the text.
        problem = "the XML is malformed, cut short, nested over 256 deep, or has a text of 10 MB"
        raise line_error(file, max(error.lineno or 0, 1), problem) from None
    except OSError as error:
        raise InputError(f"{file} cannot be read past line {line}: {error}") from None
    if root.tag not in ROOTS:
        raise InputError(f"{file} is not PubMed's XML: its root is none of {', '.join(ROOTS)}.")


def _identity(file: Location, record: etree._Element) -> tuple[str, int]:
    pmid = record.find("PMID")
    if pmid is None or not (id := _text(file, pmid)):
        raise line_error(file, record.sourceline, "a record has no PMID")
    if not (version := pmid.get("Version", "1")).isdecimal() or len(version) > 9:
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
