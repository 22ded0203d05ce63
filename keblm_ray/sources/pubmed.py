"""Reads PubMed's XML: baseline and update files, efetch output and book records.

A document is the title and the abstract, without markup, section labels or `OtherAbstract`. Files
apply in the order of their names, so a later one may replace or delete a citation.
"""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from lxml import etree

from keblm_ray.config.settings import Name
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.reading.files import GIVE_PUBMED, InputFile
from keblm_ray.sources.reading.markup import Element, element_text, stream_children
from keblm_ray.sources.tables import SCHEMAS, RawRows, Tables, Tally, drop_duplicates

ROOTS = ("PubmedArticleSet", "PubmedBookArticleSet", "MedlineCitationSet")
RECORDS = ("MedlineCitation", "BookDocument")
DELETIONS = ("DeleteCitation", "DeleteDocument")
DELETED = -1
"""As a version, this deletes all versions. `DELETED - n` deletes version n alone."""


class Pubmed(Source):
    tables = ("documents",)
    file_names = (r".*\.xml",)
    terms = "Courtesy of NLM. An abstract may be its publisher's copyright."
    raw = {"citations": SCHEMAS["documents"].append(pa.field("version", pa.int32()))}  # noqa: RUF012
    version = 2
    correction = "Version 1 read 10⁹ as 109, and deleted all versions of a citation for one."

    format: Literal["pubmed"] = "pubmed"
    namespace: Name = "pubmed"

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        for entry in stream_children(file, ROOTS, "PubMed's XML", GIVE_PUBMED):
            if entry.tag in DELETIONS:
                for pmid in entry.iterchildren("PMID"):
                    version = _version(file, pmid, otherwise=0)
                    rows.add("citations", _text(file, pmid), None, DELETED - version)
            for record in [entry] if entry.tag in RECORDS else entry.iterchildren(*RECORDS):
                pmid = record.find("PMID")
                if pmid is None or not (id := _text(file, pmid)):
                    raise file.line_error(record.sourceline, "a record has no PMID")
                rows.tally.records += 1
                # Even without an abstract, it replaces an earlier version that had one.
                rows.add("citations", id, _document(file, record), _version(file, pmid, 1))

    def settle(self, raw: Tables, tally: Tally) -> Tables:
        """Keeps the last record of each PMID's highest version that no later entry deletes."""
        entries = raw["citations"]
        place, version = np.arange(len(entries)), entries["version"].to_numpy()
        pmid = pc.index_in(entries["doc_id"], entries["doc_id"].unique()).to_numpy()
        is_record = version > DELETED
        named_version = np.where(is_record, version, DELETED - version)
        _, versioned = np.unique(pmid.astype(np.int64) << 32 | named_version, return_inverse=True)
        is_live = _follows_deletions(version == DELETED, pmid)
        is_live &= _follows_deletions(version < DELETED, versioned)

        events = pa.table({"place": place, "pmid": pmid, "version": version}).filter(is_record)
        live = tally.keep(events, is_live[is_record], "deleted")
        newest_first = live.sort_by([("version", "descending"), ("place", "descending")])
        latest = drop_duplicates(newest_first, ["pmid"])
        tally.drop("another version is later", len(live) - len(latest))
        documents = entries.drop_columns("version").take(np.sort(latest["place"].to_numpy()))
        return {"documents": tally.keep(documents, documents["text"].is_valid(), "no abstract")}


def _follows_deletions(is_deletion: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Returns whether each entry comes after the last deletion in its group."""
    place, deleted_at = np.arange(len(group)), np.full(len(group), -1)
    np.maximum.at(deleted_at, group[is_deletion], place[is_deletion])
    return place > deleted_at[group]


def _version(file: InputFile, pmid: Element, otherwise: int) -> int:
    version = pmid.get("Version", str(otherwise))
    if not version.isdecimal() or len(version) > 9:
        raise file.line_error(pmid.sourceline, "the PMID's Version is not a number")
    return int(version)


def _document(file: InputFile, record: Element) -> str | None:
    """Returns the title and the whole abstract. A book's title counts where no chapter's does."""
    article = record.find("Article") if record.tag == "MedlineCitation" else record
    if article is None:
        return None
    abstract = [_text(file, part) for part in article.iterfind("Abstract/AbstractText")]
    if not any(abstract):
        return None
    titles = article.findall("ArticleTitle") or article.findall("Book/BookTitle")
    return " ".join(filter(None, [*(_text(file, title) for title in titles), *abstract]))


def _text(file: InputFile, element: Element) -> str:
    if len(element) and next(element.iter(etree.Entity), None) is not None:
        raise file.line_error(element.sourceline, "an entity is used, and none are loaded")
    return element_text(element)
