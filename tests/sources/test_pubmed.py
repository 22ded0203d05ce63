import gzip
import random
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import pytest

from keblm_ray.errors import InputError
from keblm_ray.sources.pubmed import Pubmed
from keblm_ray.sources.reading import markup
from tests.sources.readings import rows_of


def citation(pmid, title="A title.", *abstract, version=1, rest=""):
    parts = "".join(f'<AbstractText Label="PART">{part}</AbstractText>' for part in abstract)
    return (
        f'<MedlineCitation><PMID Version="{version}">{pmid}</PMID><Article>'
        f"<ArticleTitle>{title}</ArticleTitle><Abstract>{parts}"
        f"<CopyrightInformation>Reserved.</CopyrightInformation></Abstract></Article>{rest}"
        "</MedlineCitation>"
    )


def article(*arguments, **keywords):
    return f"<PubmedArticle>{citation(*arguments, **keywords)}<PubmedData/></PubmedArticle>\n"


def articles(*entries, root="PubmedArticleSet", doctype=""):
    return f'<?xml version="1.0"?>\n{doctype}\n<{root}>\n{"".join(entries)}</{root}>\n'


def read(tmp_path, content, name="x.xml"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    reading = Pubmed(path=str(tmp_path / name)).read()
    rows = reading.tables["documents"].to_pylist()
    return {row["doc_id"]: row["text"] for row in rows}, reading.tally.dropped


def test_a_document_is_the_title_and_the_whole_abstract(tmp_path):
    other = (
        "<OtherAbstract><AbstractText>Résumé.</AbstractText></OtherAbstract>"
        "<CommentsCorrections><PMID>9</PMID></CommentsCorrections>"
    )
    content = articles(
        article(1, "On H<sub>2</sub>O.", "It <i>is\n  wet</i> &amp; clear.", "", "So.", rest=other),
        article(2, "", "No<!-- a comment --> title."),
        article(3, "No abstract.", rest=other),
        article(4, "An empty one.", " "),
    )
    expected = {"1": "On H2O. It is wet & clear. So.", "2": "No title."}, {"no abstract": 2}
    assert read(tmp_path, content) == expected
    assert read(tmp_path, gzip.compress(content.encode()), "x.xml.gz") == expected


def test_the_latest_version_wins_and_a_deletion_removes(tmp_path):
    content = articles(
        article(1, "", "Second.", version=2),
        article(1, "", "First."),
        article(2, "", "Old."),
        article(2, "", "Revised."),
        article(3, "", "Gone."),
        "<DeleteCitation><PMID>3</PMID><PMID>8</PMID></DeleteCitation>",
    )
    dropped = {"another version is later": 2, "deleted": 1}
    assert read(tmp_path, content) == ({"1": "Second.", "2": "Revised."}, dropped)


def test_later_files_win_whatever_their_folder(tmp_path):
    files = {
        "updates/n1.xml": [article(n, "", "Old.") for n in (1, 2, 3, 4)]
        + [article(5, "", "Two.", version=2)],
        "baseline/n2.xml": [
            article(1, "", "New."),
            "<DeleteCitation><PMID>2</PMID><PMID>3</PMID></DeleteCitation>",
        ],
        "updates/n3.xml": [
            article(3, "", "Back."),
            article(4, "Lost its abstract."),
            article(5, "", "One."),
        ],
    }
    for name, entries in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(articles(*entries))
        (tmp_path / f"{name}.md5").write_text("not XML")
    reading = Pubmed(path=str(tmp_path)).read()
    assert sorted(rows_of(reading)["documents"]) == [("1", "New."), ("3", "Back."), ("5", "Two.")]
    assert reading.tally.records == 3 + reading.tally.dropped.total() == 9


def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(markup, "MAX_ELEMENT", 1 << 20)
    assert (
        len(read(tmp_path, articles(*(article(n, "", "x" * 900) for n in range(2000))))[0]) == 2000
    )
    with pytest.raises(InputError, match="an element of over 1 MB"):
        read(tmp_path, articles(article(1, "", "<i>x</i>" * 200_000)))


def test_books_and_the_older_root(tmp_path):
    book = (
        "<PubmedBookArticle><BookDocument><PMID>{}</PMID><Book><BookTitle>Book.</BookTitle></Book>"
        "{}<Abstract><AbstractText>Text.</AbstractText></Abstract></BookDocument>"
        "</PubmedBookArticle>"
    )
    books = articles(book.format(1, ""), book.format(2, "<ArticleTitle>Chapter.</ArticleTitle>"))
    assert read(tmp_path, books)[0] == {"1": "Book. Text.", "2": "Chapter. Text."}
    old = articles(citation(5, "T.", "A."), citation(6, "U.", "B."), root="MedlineCitationSet")
    assert read(tmp_path, old)[0] == {"5": "T. A.", "6": "U. B."}


@pytest.mark.parametrize("seed", range(20))
def test_random_markup_reads_as_the_standard_library_reads_it(tmp_path, seed):
    rng = random.Random(seed)

    def markup(depth=0):
        text = escape("".join(rng.choices("aβ<&> \n\t'\"", k=rng.randrange(8))))
        if depth > 3 or rng.random() < 0.4:
            return f"x{text}"
        tag = rng.choice(["i", "sup", "b"])
        return f"{text}<{tag}>{markup(depth + 1)}</{tag}>{markup(depth + 1)}"

    entries = [article(i, *(markup() for _ in range(rng.randint(2, 5)))) for i in range(30)]
    expected = {}
    for record in ElementTree.fromstring(content := articles(*entries)):
        parts = [*record.iter("ArticleTitle"), *record.iter("AbstractText")]
        words = " ".join("".join(part.itertext()) for part in parts).split()
        expected[record.findtext(".//PMID")] = " ".join(words)
    assert read(tmp_path, content)[0] == expected


def test_no_dtd_and_no_entity_is_loaded(tmp_path):
    (tmp_path / "broken.dtd").write_text("<!this would not parse")
    doctype = f'<!DOCTYPE PubmedArticleSet SYSTEM "{tmp_path}/broken.dtd">'
    assert read(tmp_path, articles(article(1, "T.", "A."), doctype=doctype))[0] == {"1": "T. A."}

    (tmp_path / "other.txt").write_text("kidney")
    doctype = f'<!DOCTYPE PubmedArticleSet [<!ENTITY e SYSTEM "{tmp_path}/other.txt">]>'
    with pytest.raises(InputError, match="line 4: an entity is used"):
        read(tmp_path, articles(article(1, "T.", "&e;"), doctype=doctype))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (articles(article(1), article(2, "kidney"))[:-150], "line 5: the XML is malformed, cut"),
        (articles(article(1, "kidney <i>")), "line 4: the XML is malformed"),
        (articles(article("", "kidney")), "line 4: a record has no PMID"),
        (articles(article(1, version="kidney")), "line 4: the PMID's Version is not a number"),
        (articles(root="other"), "is not PubMed's XML"),
        (articles(article(1, "<i>" * 300 + "</i>" * 300)), "nested over 256 deep"),
        ("", "is empty"),
        (articles(article(1, "kidney")) * 2, "line 6: the file holds several XML documents"),
        ("PMID- 1\nTI  - kidney", "line 1: the XML is malformed.*Give PubMed's XML"),
    ],
)
def test_a_bad_file_is_named_with_the_place_and_never_quoted(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"x\.xml.*{message}") as raised:
        read(tmp_path, content)
    assert "kidney" not in str(raised.value)


def test_a_download_that_was_cut_short_is_an_error(tmp_path):
    whole = gzip.compress(articles(*(article(i, "T.", "A.") for i in range(500))).encode())
    with pytest.raises(InputError, match=r"x\.xml\.gz"):
        read(tmp_path, whole[: len(whole) // 2], "x.xml.gz")


MATH = '<m:math xmlns:m="http://www.w3.org/1998/Math/MathML">{}</m:math>'


@pytest.mark.parametrize(
    ("marked", "plain"),
    [
        ("4 × 10<sup>9</sup>/L, p = 10<sup>−8</sup>", "4 × 10^9/L, p = 10^−8"),
        ("10 <sup>9</sup>, 10<sup>-</sup><sup>3</sup>, 10<sup><i>n</i></sup>", "10^9, 10^-3, 10^n"),
        (
            "<i>10</i><sup>6</sup>, SO<sub>4</sub><sup>2-</sup>, P2<sub>1</sub>",
            "10^6, SO4^2-, P2_1",
        ),
        ("log<sub>10</sub>5", "log10 5"),
        (
            "m<sup>2</sup>, CD4<sup>+</sup>, 1<sup>st</sup>, in 2019 <sup>18</sup>F",
            "m2, CD4+, 1st, in 2019 18F",
        ),
        (MATH.format("<m:msup> <m:mn>10</m:mn> <m:mn>9</m:mn> </m:msup>"), "10^9"),
        (MATH.format("<m:mfrac><m:mn>1</m:mn><m:mn>2</m:mn></m:mfrac>"), "1/2"),
    ],
)
def test_raised_and_lowered_digits_stay_apart_from_their_neighbours(tmp_path, marked, plain):
    assert read(tmp_path, articles(article(1, "", marked)))[0] == {"1": plain}


@pytest.mark.parametrize("seed", range(10))
def test_a_deletion_removes_the_version_that_it_names(tmp_path, seed):
    rng, entries, live = random.Random(seed), [], {}
    for place in range(60):
        pmid, version, kind = str(rng.randrange(8)), rng.randint(1, 3), rng.random()
        if kind < 0.6:
            entries.append(article(pmid, "", f"Text {place}.", version=version))
            live[pmid, version] = f"Text {place}."
        else:
            named = f' Version="{version}"' if kind < 0.9 else ""
            entries.append(f"<DeleteCitation><PMID{named}>{pmid}</PMID></DeleteCitation>")
            for each in [version] if named else (1, 2, 3):
                live.pop((pmid, each), None)
    expected = {pmid: text for (pmid, _), text in sorted(live.items())}
    assert read(tmp_path, articles(*entries))[0] == expected
