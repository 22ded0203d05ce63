"""One random ontology as OBO, as OWL in the layouts that rdflib writes, and as OBO Graph JSON."""

import json
import random

import pytest
from rdflib import DCTERMS, OWL, RDF, RDFS, BNode, Graph, Literal, Namespace, URIRef

from keblm_ray.errors import InputError
from keblm_ray.sources.dictionaries import name_source
from keblm_ray.sources.obo import Obo
from tests.sources.readings import rows_of

OBO = Namespace("http://purl.obolibrary.org/obo/")
IN_OWL = Namespace("http://www.geneontology.org/formats/oboInOwl#")
OLD, LICENCE = OBO["x#old"], "https://example.org/licence"


def random_terms(seed):
    rng = random.Random(seed)

    def text():
        return "a " + "".join(rng.choices("b<&>'é]", k=5))

    return [
        {
            "id": id,
            **{key: text() for key in ("name", "exact", "broad", "discarded", "def", "comment")},
            "links": [(each, rng.randrange(12)) for each in ("is a", "eats")],
            "obsolete": id == 3,
        }
        for id in range(12)
    ]


def expected_rows(terms):
    live = [term for term in terms if not term["obsolete"]]
    rows = {
        "concepts": [(t["id"], t["name"], ["things"]) for t in live],
        "names": [(t["id"], t[key]) for t in live for key in ("name", "exact")],
        "descriptions": [(t["id"], t["def"]) for t in live],
        "documents": [(t["id"], t["comment"]) for t in live],
        "triples": [(t["id"], r, f"X:{tail}") for t in live for r, tail in t["links"] if tail != 3],
        "xrefs": [
            *((t["id"], "alternative", f"X:9{t['id']}") for t in live),
            *((t["id"], "xref", f"MESH:D{t['id']}") for t in live),
            (0, "alternative", "X:3"),
        ],
    }
    return {name: sorted((f"X:{id}", *rest) for id, *rest in own) for name, own in rows.items()}


def as_obo(terms):
    lines = ['synonymtypedef: old "discarded"', f"property_value: dcterms:license {LICENCE}"]
    for t in terms:
        lines += ["[Term]", f"id: X:{t['id']}", f"name: {t['name']}", "namespace: things"]
        lines += [f'synonym: "{t["exact"]}" EXACT []', f'synonym: "{t["broad"]}" BROAD []']
        lines += [f'synonym: "{t["discarded"]}" EXACT old []', f'def: "{t["def"]}" []']
        lines += [f"comment: {t['comment']}", f"alt_id: X:9{t['id']}", f"xref: MESH:D{t['id']}"]
        lines += [f"is_a: X:{t['links'][0][1]}", f"relationship: RO:1 X:{t['links'][1][1]}"]
        lines += ["is_obsolete: true", "replaced_by: X:0"] * t["obsolete"]
    return "\n".join([*lines, "[Typedef]", "id: RO:1", "name: eats"])


def as_graph(terms):
    graph = Graph()

    def describe(node, *properties):
        for property, value in properties:
            graph.add((node, property, value if hasattr(value, "n3") else Literal(value)))
        return node

    describe(OBO["x.owl"], (RDF.type, OWL.Ontology), (DCTERMS.license, URIRef(LICENCE)))
    describe(OBO.RO_1, (RDF.type, OWL.ObjectProperty), (RDFS.label, "eats"))
    describe(OLD, (RDF.type, OWL.AnnotationProperty), (RDFS.label, "discarded"))
    describe(OBO.X_77, (RDF.type, OWL.NamedIndividual), (RDFS.label, "no class"))
    describe(OBO.Y_1, (RDF.type, OWL.Class))
    for t in terms:
        (_, parent), (_, eaten) = t["links"]
        some, only = (
            describe(BNode(), (RDF.type, OWL.Restriction), (OWL.onProperty, OBO.RO_1), value)
            for value in ((OWL.someValuesFrom, OBO[f"X_{eaten}"]), (OWL.allValuesFrom, OBO.X_1))
        )
        node = describe(
            OBO[f"X_{t['id']}"],
            *((RDF.type, OWL.Class), (IN_OWL.hasOBONamespace, "things")),
            *((RDFS.label, Literal(t["name"], "en-GB")), (RDFS.label, Literal("Ding", "de"))),
            *((IN_OWL.hasExactSynonym, t[key]) for key in ("exact", "discarded")),
            *((IN_OWL.hasBroadSynonym, t["broad"]), (OBO.IAO_0000115, t["def"])),
            *((RDFS.comment, t["comment"]), (IN_OWL.hasAlternativeId, f"X:9{t['id']}")),
            *((RDFS.subClassOf, each) for each in (OBO[f"X_{parent}"], some, only, OWL.Thing)),
            *((IN_OWL.hasDbXref, f"MESH:D{t['id']}"), (OWL.deprecated, t["obsolete"])),
            *[(OBO.IAO_0100001, OBO.X_0)] * t["obsolete"],
        )
        describe(
            BNode(),
            *((RDF.type, OWL.Axiom), (OWL.annotatedSource, node), (IN_OWL.hasSynonymType, OLD)),
            *(
                (OWL.annotatedProperty, IN_OWL.hasExactSynonym),
                (OWL.annotatedTarget, t["discarded"]),
            ),
        )
    return graph


def as_json(terms):
    nodes = [{"id": OBO.RO_1, "lbl": "eats", "type": "PROPERTY"}, {"id": OBO.Y_1, "type": "CLASS"}]
    nodes.append({"id": OLD, "lbl": "discarded", "type": "PROPERTY"})
    edges = []
    for t in terms:
        iri, id = OBO[f"X_{t['id']}"], t["id"]
        values = [(IN_OWL.hasOBONamespace, "things"), (IN_OWL.hasAlternativeId, f"X:9{id}")]
        values += [(OBO.IAO_0100001, OBO.X_0)] * t["obsolete"]
        meta = {
            "definition": {"val": t["def"]},
            "comments": [t["comment"]],
            "xrefs": [{"val": f"MESH:D{id}"}],
            "deprecated": t["obsolete"],
            "basicPropertyValues": [{"pred": pred, "val": val} for pred, val in values],
            "synonyms": [
                {"pred": "hasExactSynonym", "val": t["exact"]},
                {"pred": "hasBroadSynonym", "val": t["broad"]},
                {"pred": "hasExactSynonym", "val": t["discarded"], "synonymType": OLD},
            ],
        }
        nodes.append({"id": iri, "lbl": t["name"], "type": "CLASS", "meta": meta})
        for pred, (_, tail) in zip(["is_a", OBO.RO_1], t["links"], strict=True):
            edges.append({"sub": iri, "pred": pred, "obj": OBO[f"X_{tail}"]})
    meta = {"basicPropertyValues": [{"pred": DCTERMS.license, "val": LICENCE}]}
    return json.dumps({"graphs": [{"meta": meta, "nodes": nodes, "edges": edges}]})


FORMS = {
    "x.obo": as_obo,
    "flat.owl": lambda terms: as_graph(terms).serialize(format="xml"),
    "nested.owl": lambda terms: as_graph(terms).serialize(format="pretty-xml", max_depth=99),
    "x.json": as_json,
}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_tables(tmp_path, name, seed):
    (tmp_path / name).write_text(FORMS[name](terms := random_terms(seed)))
    for source in Obo(path=str(tmp_path)), name_source(tmp_path / name):
        reading = source.read()
        assert {table: sorted(rows) for table, rows in rows_of(reading).items()} == expected_rows(
            terms
        )
        assert not reading.tally.suspicious


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_its_licence(tmp_path, name):
    (tmp_path / name).write_text(FORMS[name](random_terms(0)))
    assert Obo(path=str(tmp_path)).stated_terms() == LICENCE


def test_a_release_in_all_its_forms_is_read_once(tmp_path):
    for name, write in FORMS.items():
        (tmp_path / name).write_text(write(random_terms(0)))
    assert [file.name for [file] in Obo(path=str(tmp_path)).inputs()] == ["x.obo"]


def owl(tmp_path, body, doctype="", **keys):
    namespaces = (
        f'xmlns:rdf="{RDF}" xmlns:rdfs="{RDFS}" xmlns:owl="{OWL}" xml:base="http://e.org/o"'
    )
    (tmp_path / "x.owl").write_text(f"{doctype}<rdf:RDF {namespaces}>\n{body}</rdf:RDF>")
    return rows_of(Obo(path=str(tmp_path), **keys).read())


def test_owl_as_an_editor_saves_it(tmp_path):
    body = """
    <owl:Class rdf:ID="Cyst" rdfs:label="cyst"><rdfs:subClassOf rdf:parseType="Resource">
      <owl:onProperty rdf:resource="#liesIn"/><owl:someValuesFrom rdf:resource="&efo;EFO_0001"/>
    </rdfs:subClassOf></owl:Class>
    <rdf:Description rdf:about="#Cyst">
      <rdfs:comment>A <![CDATA[<sac>]]></rdfs:comment></rdf:Description>
    <owl:Class rdf:about="&efo;EFO_0001" xml:lang="de"><rdfs:label>Niere</rdfs:label></owl:Class>"""
    doctype, cyst = (
        '<!DOCTYPE r [<!ENTITY efo "http://www.ebi.ac.uk/efo/">]>',
        "http://e.org/o#Cyst",
    )
    rows = owl(tmp_path, body, doctype)
    assert rows["names"] == [(cyst, "cyst")]
    assert (rows["triples"], rows["documents"]) == (
        [(cyst, "lies in", "EFO:0001")],
        [(cyst, "A <sac>")],
    )
    assert ("EFO:0001", "Niere") in owl(tmp_path, body, doctype, language="de")["names"]


def test_only_classes_become_concepts_wherever_they_are_declared(tmp_path):
    body = """<owl:ObjectProperty rdf:about="#RO_0009"/><owl:Class rdf:about="#X_001"/>
    <rdf:Description rdf:about="#RO_0009" rdfs:label="eats"/>
    <rdf:Description rdf:about="#author" rdfs:label="Not a class"/>
    <rdf:Description rdf:about="#X_001" rdfs:label="cat"><rdfs:subClassOf rdf:parseType="Resource">
      <owl:onProperty rdf:resource="#RO_0009"/><owl:someValuesFrom rdf:resource="#X_002"/>
    </rdfs:subClassOf></rdf:Description>"""
    rows = owl(tmp_path, body)
    assert (rows["names"], rows["triples"]) == ([("X:001", "cat")], [("X:001", "eats", "X:002")])


def test_owl_loads_no_other_file_and_expands_no_entity_without_end(tmp_path):
    (tmp_path / "other.txt").write_text("Secret")
    laughs = (
        "".join(f'<!ENTITY e{n} "{f"&e{n + 1};" * 10}">' for n in range(12)) + '<!ENTITY e12 "a">'
    )
    body = '<owl:Class rdf:ID="a"><rdfs:label>&e0;</rdfs:label></owl:Class>'
    for entities in f'<!ENTITY e0 SYSTEM "{tmp_path}/other.txt">', laughs:
        with pytest.raises(InputError, match="the XML is malformed"):
            owl(tmp_path, body, f"<!DOCTYPE r [{entities}]>")


def test_an_ontology_without_classes_or_of_other_json_says_what_to_give(tmp_path):
    with pytest.raises(InputError, match=r"no class of OWL.*merged release"):
        owl(tmp_path, "")
    (tmp_path / "x.json").write_text('[{"id": "1"}]')
    with pytest.raises(InputError, match=r"is not OBO Graph JSON.*format: table"):
        Obo(path=str(tmp_path / "x.json")).read()
