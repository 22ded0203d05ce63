import gzip
import random

import pytest

from keblm_ray.errors import InputError
from keblm_ray.sources.dictionaries import name_source
from keblm_ray.sources.reading import blocks
from keblm_ray.sources.reading.markup import strip_html
from keblm_ray.sources.umls import Umls
from tests.sources.readings import rows_of, zipped


def name(cui, text, flags="S PF Y", language="ENG", vocabulary="MSH", suppress="N", atom="A0"):
    ts, stt, ispref = flags.split()
    identity = f"{cui}|{language}|{ts}|L|{stt}|S|{ispref}|{atom}"
    return f"{identity}||||{vocabulary}|ET|D|{text}|0|{suppress}||\n"


def relation(first, rel, second, rela="", vocabulary="MSH", suppress="N"):
    return f"{first}|A|AUI|{rel}|{second}|A|AUI|{rela}|R||{vocabulary}|MSH|||{suppress}||\n"


FILES = {
    "MRCONSO": [
        name("C1", "NA"),
        name("C1", "Cysts, Renal", "P VO Y"),
        name("C1", "RENAL CYST", "P PF N", vocabulary="NCI"),
        name("C1", "Renal cyst", "P PF Y"),
        name("C1", "Renal cyst", "P PF N"),
        name("C1", "Quiste renal ñ", "P PF Y", language="SPA", atom="A9"),
        name("C2", "Old name", "P PF Y", suppress="O"),
        name("C2", '"Big kidney'),
        name("C3", "null", "P PF Y", vocabulary="NCI"),
        name("C4", "Gone", "P PF Y", suppress="E"),
    ],
    "MRDEF": [
        'C1|A0|AT||MSH|<p>A <a href="x">sac</a>.</p><p>Size <5 &amp; >2.</p>|N||\n',
        "C1|A9|AT||MSHSPA|Un saco.|N||\n",
        "C2|A0|AT||MSH|Obsolete.|O||\n",
        "C4|A0|AT||MSH|Nameless.|N||\n",
    ],
    "MRREL": [
        relation("C1", "RO", "C3", "may_treat", vocabulary="NCI"),
        relation("C2", "CHD", "C1", "isa"),
        relation("C2", "CHD", "C1", "isa"),
        relation("C1", "PAR", "C2"),
        relation("C1", "SY", "C1"),
        relation("C3", "RO", "C2", suppress="Y"),
    ],
    "MRSTY": [
        "C1|T047|B|Disease|AT||\n",
        "C1|T020|A|Abnormality|AT||\n",
        "C4|T047|B|Disease|AT||\n",
    ],
}


@pytest.fixture
def release(tmp_path):
    (meta := tmp_path / "2024AA" / "META").mkdir(parents=True)
    for kind, lines in FILES.items():
        (meta / f"{kind}.RRF").write_text("".join(lines))
    (meta / "MRSAT.RRF").write_text("not read")
    return meta


def test_every_table(release):
    reading = Umls(path=str(release.parent)).read()
    assert rows_of(reading) == {
        "concepts": [
            ("C1", "Renal cyst", ["Abnormality", "Disease"]),
            ("C3", "null", []),
            ("C2", '"Big kidney', []),
        ],
        "names": [
            *(("C1", each) for each in ("NA", "Cysts, Renal", "RENAL CYST", "Renal cyst")),
            *[("C2", '"Big kidney'), ("C3", "null")],
        ],
        "descriptions": [("C1", "A sac. Size <5 & >2.")],
        "triples": [
            ("C3", "may treat", "C1"),
            ("C1", "is a", "C2"),
            ("C2", "is a parent of", "C1"),
        ],
    }
    assert reading.tally.records == sum(map(len, FILES.values()))
    assert reading.tally.dropped == {
        "name in another language": 1,
        "suppressed name": 2,
        "repeated row of names": 1,
        "definition in another language": 1,
        "suppressed definition": 1,
        "definition of a concept with no name left": 1,
        "concept without a name": 1,
        "suppressed relation": 1,
        "relation of a concept to itself": 1,
        "repeated row of triples": 1,
    }


@pytest.mark.parametrize(
    ("settings", "preferred", "descriptions", "triples"),
    [
        ({"languages": ["spa", "ENG"]}, {"Quiste renal ñ", '"Big kidney', "null"}, 2, 3),
        ({"vocabularies": ["NCI"]}, {"RENAL CYST", "null"}, 0, 1),
        ({"suppressed": True}, {"Renal cyst", "Old name", "null", "Gone"}, 3, 4),
    ],
)
def test_filters(release, settings, preferred, descriptions, triples):
    rows = rows_of(Umls(path=str(release), **settings).read())
    assert {name for _, name, _ in rows["concepts"]} == preferred
    assert (len(rows["descriptions"]), len(rows["triples"])) == (descriptions, triples)


@pytest.mark.parametrize("seed", range(25))
def test_parts_that_are_cut_anywhere_give_the_same_tables(release, monkeypatch, seed):
    rng, expected = random.Random(seed), Umls(path=str(release)).read()
    monkeypatch.setattr(blocks, "BLOCK_BYTES", rng.choice([7, 100, 10_000]))
    for kind, lines in FILES.items():
        text = rng.choice(["", "\n"]).join(lines).replace("\n", rng.choice(["\n", "\r\n"]))
        content = (rng.choice(["", "\ufeff"]) + rng.choice([text, text.rstrip()])).encode()
        cuts = [0, *sorted(rng.sample(range(9, len(content) - 5, 5), 2)), None]  # No empty part.
        (release / f"{kind}.RRF").unlink()
        for part, start, stop in zip(["aa", "ab", "ac"], cuts, cuts[1:], strict=False):
            (release / f"{kind}.RRF.{part}.gz").write_bytes(gzip.compress(content[start:stop]))
    assert Umls(path=str(release / "MR*")).read() == expected


@pytest.mark.parametrize(("content", "message"), [("", "empty"), ("<html>", "a web page")])
def test_a_part_whose_download_failed_is_named(tmp_path, content, message):
    (tmp_path / "MRCONSO.RRF.aa").write_text("".join(FILES["MRCONSO"]))
    (tmp_path / "MRCONSO.RRF.ab").write_text(content)
    with pytest.raises(InputError, match=f"MRCONSO.RRF.ab is {message}"):
        Umls(path=str(tmp_path)).read()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (
            "MRCONSO.RRF",
            "".join(FILES["MRCONSO"])[:-15],
            r"MRCONSO.RRF, line 10: expected 18 fields",
        ),
        ("MRREL.RRF", "\n" + FILES["MRSTY"][0], "MRREL.RRF, line 2: expected 16 fields"),
        ("MRDEF.RRF", "\n\n" + "Disease" * 2_000_000, "MRDEF.RRF, line 3: longer than 1,000,000"),
        ("MRDEF.RRF", "Disease \udce9", "MRDEF.RRF, line 1: this is not UTF-8"),
        ("MRREL.RRF", "", "MRREL.RRF is empty"),
        ("MRSTY.RRF.ab", "", "MRSTY should be one file, or parts that run from .aa"),
        ("MRSTY.RRF.gz", "", "MRSTY should be one file"),
    ],
    ids=range(7),
)
def test_a_bad_release_is_named_with_the_place(release, monkeypatch, file, content, message):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 300 if len(content) < 10_000 else 1 << 20)
    (release / file).write_bytes(content.encode(errors="surrogateescape"))
    with pytest.raises(InputError, match=message) as raised:
        Umls(path=str(release)).read()
    assert "Disease" not in str(raised.value)


def test_a_vocabulary_may_have_small_letters(release):
    expected = Umls(path=str(release), vocabularies=["NCI"]).read()
    for file in release.iterdir():
        file.write_text(file.read_text().replace("|NCI|", "|NCI_caDSR|"))
    assert Umls(path=str(release), vocabularies=["NCI_caDSR"]).read() == expected


def test_a_release_provides_only_what_it_has(release):
    (release / "MRREL.RRF").unlink()
    assert Umls(path=str(release)).provides == ("concepts", "names", "descriptions")
    (release / "MRCONSO.RRF").unlink()
    with pytest.raises(InputError, match="has no MRCONSO"):
        Umls(path=str(release)).read()


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<h3>Why?</h3><UL><li>One</li><li>Two<br/>three</li></UL>", "Why? One Two three"),
        ("H<sub>2</sub>O &lt;b&gt; &#946; <a href='/a>b' class=c>link</a>", "H2O <b> β link"),
        ("4 × 10<SUP>9</SUP>/L, &notit;", "4 × 10^9/L, &notit;"),
        ("if x<a and y>b, p<0.05, R&D, ear&notch, <NAME>", None),
    ],
)
def test_html_goes_and_comparisons_stay(html, text):
    assert strip_html(html) == (text or html)


def test_a_name_loses_its_escapes(tmp_path):
    (tmp_path / "MRCONSO.RRF").write_text(name("C1", "a&#x7C;b &lt;5 R&D") + name("C2", "x<y"))
    assert rows_of(Umls(path=str(tmp_path)).read())["names"] == [
        ("C1", "a|b <5 R&D"),
        ("C2", "x<y"),
    ]


def test_a_misspelt_vocabulary_is_named(release):
    doubts = Umls(path=str(release), vocabularies=["MSH", "SNOMED"]).read().tally.doubts
    assert doubts == {"vocabulary without any name: SNOMED": 1}


def test_codes_are_one_concept_only_where_their_vocabularies_agree(tmp_path):
    atoms = [
        *(("C1", "MTH", "NOCODE"), ("C2", "MTH", "NOCODE")),
        *(("C3", "RXNORM", "9606"), ("C4", "NCBI", "9606")),
        *(("C5", "ICD10", "A00"), ("C5", "ICD10CM", "A00"), ("C6", "ICD10CM", "A00")),
    ]
    lines = (name(c, f"{c} {v}", vocabulary=v).replace("|D|", f"|{code}|") for c, v, code in atoms)
    (tmp_path / "MRCONSO.RRF").write_text("".join(lines))
    rows = rows_of(name_source({"path": tmp_path, "ids": "code"}).read())
    assert [id for id, _ in rows["names"]] == ["RXNORM:9606", "NCBI:9606", "A00", "A00", "A00"]
    assert rows["xrefs"] == [(f"{each}:9606", "alternative", "9606") for each in ("RXNORM", "NCBI")]


def test_rxnorm_as_it_is_downloaded(tmp_path):
    atoms = [
        ("MMSL", "GN", "Examplamine"),
        ("RXNORM", "SY", "exa"),
        ("RXNORM", "IN", "examplamine"),
    ]
    files = {
        "rrf/RXNCONSO.RRF": "".join(
            f"11|ENG||||||1|1|11||{v}|{t}|11|{n}||N|4096|\n" for v, t, n in atoms
        ),
        "rrf/RXNREL.RRF": "11||CUI|RO|12||CUI|has_ingredient|1||RXNORM||||||\n"
        "|1|AUI|SY||2|AUI||2||MMSL||||||\n",
        "rrf/RXNSTY.RRF": "11|T121|A1|Pharmacologic Substance|||\n",
        "prescribe/rrf/RXNCONSO.RRF": "",
    }
    path = zipped(tmp_path / "RxNorm_full.zip", files)
    rows = rows_of(Umls(path=path).read())
    assert rows["concepts"] == [("11", "examplamine", ["Pharmacologic Substance"])]
    assert rows["triples"] == [("12", "has ingredient", "11")]
    assert rows_of(name_source(path).read())["names"] == rows["names"]
