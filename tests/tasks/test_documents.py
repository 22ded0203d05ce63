"""One random corpus as PubTator, as BioC in XML and JSON, and as brat."""

import json
import random
from xml.sax.saxutils import escape

import pytest

from keblm_ray.config.settings import validate
from keblm_ray.errors import InputError
from keblm_ray.tasks.formats import SplitFiles
from keblm_ray.tasks.formats.documents import DOCUMENTS
from keblm_ray.tasks.linking import Linking
from keblm_ray.tasks.tagging import Tagging
from tests.sources.readings import zipped

WORDS = ["sore", "rib", "é", "β1", "a<b", "😀x"]


def random_corpus(seed):
    """Each document's two passages, and in each the mentions: (start, text, id)."""
    rng, corpus = random.Random(seed), {}
    for id in range(4):
        passages = corpus[str(id)] = []
        for _ in range(2):
            words = [f"{rng.choice(WORDS)}{chr(97 + at)}" for at in range(rng.randint(2, 6))]
            text = " ".join(words)
            passages.append((text, [(text.index(x), x, f"MESH:D{len(x)}") for x in words[1::2]]))
    return corpus


def placed(passages, gap=1, size=len):
    offset = 0
    for text, mentions in passages:
        yield offset, text, [(offset + size(text[:at]), size(x), x, id) for at, x, id in mentions]
        offset += size(text) + gap


def as_pubtator(corpus, pad=""):
    lines = []
    for id, passages in corpus.items():
        lines += [f"{id}|{kind}|{text}" for kind, (text, _) in zip("ta", passages, strict=True)]
        mentions = (each for _, _, own in placed(passages) for each in own)
        lines += [f"{id}\t{at}\t{at + n}\t{x}\tT\t{concept}" for at, n, x, concept in mentions]
    return {"a.txt": f"{pad}\n".join(lines)}


def as_bioc_xml(corpus, size=len):
    xml = '<!DOCTYPE collection SYSTEM "BioC.dtd"><collection><source>a</source>'
    for id, passages in corpus.items():
        xml += f"<document><id>{id}</id>"
        for offset, text, mentions in placed(passages, gap=5, size=size):
            xml += f"<passage><offset>{offset}</offset><text>{escape(text)}</text>"
            for at, length, mention, concept in mentions:
                xml += f'<annotation><infon key="type">T</infon><infon key="MESH">{concept}</infon>'
                xml += f'<location offset="{at}" length="{length}"/><text>{escape(mention)}</text>'
                xml += "</annotation>"
            xml += "</passage>"
        xml += "</document>"
    return {"a.xml": f"{xml}</collection>"}


def note(text, *pieces, **infons):
    locations = [{"offset": at, "length": length} for at, length in pieces]
    return {"text": text, "locations": locations, "infons": {"type": "T", **infons}}


def as_bioc_json(corpus):
    def sentence(offset, text, mentions):
        notes = [note(x, (at, length), identifier=id) for at, length, x, id in mentions]
        return {"offset": offset, "text": text, "annotations": notes}

    documents = [
        {"id": id, "passages": [{"offset": 0, "sentences": [sentence(*x) for x in placed(own)]}]}
        for id, own in corpus.items()
    ]
    return {"a.json": json.dumps({"documents": documents})}


def as_brat(corpus):
    files = {}
    for id, passages in corpus.items():
        files[f"{id}.txt"] = " ".join(text for text, _ in passages)
        mentions = [each for _, _, own in placed(passages) for each in own]
        files[f"{id}.ann"] = "".join(
            f"N{at}\tReference T{at} {concept}\tName\nT{at}\tT {at} {at + n}\t{x}\nA1\tNot T{at}\n"
            for at, n, x, concept in mentions
        )
    return files


FORMS = [
    ("pubtator", as_pubtator),
    ("pubtator", lambda corpus: as_pubtator(corpus, pad="  ")),
    ("bioc", as_bioc_xml),
    ("bioc", lambda corpus: as_bioc_xml(corpus, size=lambda text: len(text.encode()))),
    ("bioc", as_bioc_json),
    ("brat", as_brat),
]


def read(tmp_path, format, files):
    split = SplitFiles(zipped(tmp_path / "x.zip", files))
    return list(DOCUMENTS[format](split)), split.tally


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("format", "write"), FORMS)
def test_every_form_gives_the_same_mentions(tmp_path, format, write, seed):
    documents, tally = read(tmp_path, format, write(corpus := random_corpus(seed)))
    assert not tally.dropped
    for document, (id, passages) in zip(documents, corpus.items(), strict=True):
        assert (document.id, document.text) == (id, " ".join(text for text, _ in passages))
        mentions = (each for _, _, own in placed(passages) for each in own)
        expected = [((at, at + n, "T"), concept) for at, n, _, concept in mentions]
        assert [(each.span, each.id_cell) for each in document.annotations] == expected


def bioc(*notes, text="big and bent eye"):
    passage = {"offset": 0, "text": text, "annotations": notes}
    return {"a.json": json.dumps([{"id": 7, "passages": [passage]}])}


def test_the_conjuncts_of_a_composite_are_its_parts(tmp_path):
    files = bioc(
        note("big and bent eye", (0, 16), MESH="D1|D2", CompositeRole="CompositeMention"),
        note("big eye", (0, 3), (13, 3), MESH="D1", CompositeRole="IndividualMention"),
        note("bent eye", (8, 8), MESH="D2", CompositeRole="IndividualMention"),
    )
    [document], _ = read(tmp_path, "bioc", files)
    assert [(x.concepts, x.parts) for x in document.annotations] == [
        (("D1", "D2"), ("big eye", "bent eye"))
    ]


def test_bioc_as_bc5cdr_writes_it(tmp_path):
    """The abstract's offset counts the title's quote as `&apos;`, and a part is off by one."""
    notes = [
        note("big and bent eye", (15, 16), MESH="D1|D2", CompositeRole="CompositeMention"),
        note("big eye", (14, 3), (28, 3), MESH="D1", CompositeRole="IndividualMention"),
        note("bent eye", (23, 8), MESH="D2", CompositeRole="IndividualMention"),
        note("rib", (35, 3), MESH="D3"),
    ]
    abstract = {"offset": 15, "text": "Some big and bent eye or rib", "annotations": notes}
    passages = [{"offset": 0, "text": "Al's eye."}, abstract]
    [document], _ = read(tmp_path, "bioc", {"a.json": json.dumps({"id": 1, "passages": passages})})
    assert [(x.text_in(document.text), x.parts) for x in document.annotations] == [
        ("big and bent eye", ("big eye", "bent eye")),
        ("rib", ()),
    ]


@pytest.mark.parametrize("pieces", ["8 12;18 22", "8 12; 18 22", "8 12 ; 18 22"])
@pytest.mark.parametrize(
    "reference", ["T1 X:1\tpain", "Annotation:T1 Referent:X:1", "Referent:X:1 Annotation:T1"]
)
def test_the_spellings_of_brat(tmp_path, pieces, reference):
    ann = f"T1\tFinding {pieces}\tleft pain\nN1\tReference {reference}\nN2\tReference T9 X:2\n"
    [document], tally = read(tmp_path, "brat", {"1.txt": "She has left knee pain.", "1.ann": ann})
    assert [(x.pieces, x.concepts) for x in document.annotations] == [
        (((8, 12), (18, 22)), ("X:1",))
    ]
    assert tally.suspicious == {"concept of something other than a mention": 1}


def test_infons_of_other_names_and_types(tmp_path):
    infons = {"NCBI Gene identifier": "7", "valid": True, "normalized": [7]}
    [document], _ = read(tmp_path, "bioc", bioc(note("big", (0, 3), **infons)))
    assert document.annotations[0].concepts == ("7",)


def test_an_interrupted_mention_is_linked_and_not_tagged(tmp_path):
    ann = "T1\tT 0 3;13 16\tbig eye\nN1\tReference T1 X:1\t\nT2\tT 8 12;13 16\tbent eye\n?\tx\n"
    files = {"a.txt": "big and bent\r\neye", "a.ann": ann}
    (tmp_path / "names.csv").write_text("concept_id,name\nX:1,a\n")
    keys = {"format": "brat", "test": zipped(tmp_path / "x.zip", files)}
    linking = validate(Linking, keys | {"dictionary": str(tmp_path / "names.csv")}).read()
    assert [(each.text, each.concepts) for each in linking.splits["test"]] == [
        ("big eye", ("X:1",))
    ]
    tagging = validate(Tagging, keys).read(["T"])
    assert tagging.splits["test"][0].spans == ((8, 16, "T"),)
    assert "test: Dropped 1, which is suspicious: line that is none of brat's." in tagging.notes
    assert any("Dropped 1: mention that other words interrupt" in each for each in tagging.notes)


def test_an_odd_row_of_pubtator_is_counted(tmp_path):
    files = {"a.txt": "1|t|A.\n1|a|Fever.\n1\tTranslation A\tB\n1\t3\t8\tFever\tT\tD3\n"}
    [document], tally = read(tmp_path, "pubtator", files)
    assert (len(document.annotations), tally.suspicious.total()) == (1, 1)


@pytest.mark.parametrize(
    ("format", "files", "message"),
    [
        (
            "bioc",
            bioc(note("Secret", (1, 6)), text="Secret."),
            "document 7, annotation 1: .*not at",
        ),
        (
            "bioc",
            {"a.json": '{"documents": [{"id": "Secret"}]}'},
            "document 1: .*passages is missing",
        ),
        ("bioc", {"a.txt": "1|t|Secret"}, r"a\.txt"),
        ("pubtator", {"a.txt": "1|t|Secret", "b.txt": "\n"}, r"b\.txt is empty"),
        ("pubtator", as_bioc_xml({}), "line 1: expected PMID"),
        ("pubtator", {"a.txt": "1|t|Secret\n1\t0.0\t6.0\tSecret\tT\tD1"}, "line 2: expected PMID"),
        ("brat", {"a.ann": ""}, "needs its text, a.txt"),
        ("brat", {"a.ann": "T1\tT 2 8\tSecret", "a.txt": "Secret is"}, "line 1: .*not at these"),
        ("brat", {"a.ann": "T1\tT Secret", "a.txt": ""}, "line 1: expected T1"),
    ],
)
def test_an_error_names_the_place_and_quotes_no_text(tmp_path, format, files, message):
    with pytest.raises(InputError, match=message) as error:
        read(tmp_path, format, files)
    assert "Secret" not in str(error.value)
