"""Writes invented OMOP, RF2 and OWL releases, with the layout and proportions of real ones."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from random import Random

from keblm_ray.sources import snomed
from keblm_ray.sources.ontologies.owl import OBO, OBO_IN_OWL, OWL, RDF, RDFS

DATES = "19700101\t20991231"


class Names:
    def __init__(self, rng: Random) -> None:
        self.rng = rng
        self.words = ["".join(rng.choices("aeioulmnrstcdph", k=8)) for _ in range(50_000)]

    def __call__(self, words: int = 5) -> str:
        return " ".join(self.rng.choices(self.words, k=words))


def write_omop(folder: Path, concepts: int) -> None:
    """Writes OMOP tables with 3 synonyms and 40 unsorted relationships for every 6 concepts."""
    rng = Random(0)
    name, ids = Names(rng), rng.sample(range(8 * concepts), concepts)
    _write(
        folder / "CONCEPT.csv",
        "concept_id concept_name domain_id vocabulary_id concept_class_id standard_concept "
        "concept_code valid_start_date valid_end_date invalid_reason",
        (
            f"{id}\t{name(7)}\tDrug\tRxNorm\tClinical Drug\tS\t{id + 7}\t{DATES}\t"
            + "U" * (id % 10 == 0)
            for id in ids
        ),
    )
    _write(
        folder / "CONCEPT_SYNONYM.csv",
        "concept_id concept_synonym_name language_concept_id",
        (f"{rng.choice(ids)}\t{name()}\t4180186" for _ in range(concepts // 2)),
    )
    kinds = ["Is a", "Subsumes", "Maps to", "Mapped from", "RxNorm has ing", "Has brand name"]
    _write(
        folder / "CONCEPT_RELATIONSHIP.csv",
        "concept_id_1 concept_id_2 relationship_id valid_start_date valid_end_date invalid_reason",
        (
            f"{rng.choice(ids)}\t{rng.choice(ids)}\t{kinds[row % 6]}\t{DATES}\t"
            for row in range(concepts * 40 // 6)
        ),
    )


def write_rf2(folder: Path, concepts: int) -> None:
    """Writes RF2 files. A concept has 7 relationships, and 3 descriptions in 2 language sets."""
    rng, ids = Random(0), range(100_000_000, 100_000_000 + concepts)
    name = Names(rng)

    def write(file: str, columns: str, rows: Iterable[tuple[object, bool, str]]) -> None:
        lines = (
            f"{id}\t20250101\t{active:d}\t900000000000207008\t{cells}" for id, active, cells in rows
        )
        header = f"id effectiveTime active moduleId {columns}"
        _write(folder / f"{file}_INT_20250101.txt", header, lines)

    def descriptions() -> Iterator[tuple[object, bool, str]]:
        for id in ids:
            full = f"{name()} ({'attribute' if id - ids[0] < 100 else 'finding'})"
            terms = [(snomed.FULL_NAME, full), *(("900000000000013009", name()) for _ in "ab")]
            for at, (type, term) in enumerate(terms):
                yield 3 * id + at, True, f"{id}\ten\t{type}\t{term}\t900000000000448009"

    def language_rows() -> Iterator[tuple[object, bool, str]]:
        for id in range(3 * ids.start, 3 * ids.stop):
            acceptability = "900000000000549004" if id % 3 == 2 else snomed.PREFERRED
            for refset in snomed.US_ENGLISH, "900000000000508004":
                yield f"{rng.getrandbits(144):036x}", True, f"{refset}\t{id}\t{acceptability}"

    links = (
        f"{rng.choice(ids)}\t{rng.choice(ids)}\t0\t{rng.choice(ids[:100])}\t900000000000011006"
        for _ in range(7 * concepts)
    )
    states = ((id, id % 4 > 0 or id in ids[:100], "900000000000074008") for id in ids)
    write("sct2_Concept_Snapshot", "definitionStatusId", states)
    columns = "conceptId languageCode typeId term caseSignificanceId"
    write("sct2_Description_Snapshot-en", columns, descriptions())
    columns = "refsetId referencedComponentId acceptabilityId"
    write("der2_cRefset_LanguageSnapshot-en", columns, language_rows())
    columns = "sourceId destinationId relationshipGroup typeId characteristicTypeId"
    write(
        "sct2_Relationship_Snapshot",
        columns,
        ((n, n % 5 < 2, link) for n, link in enumerate(links)),
    )


def write_owl(folder: Path, classes: int) -> None:
    """Writes an ontology as the OWL API does, repeating synonyms and definitions in axioms."""
    rng = Random(0)
    name = Names(rng)

    def some_class() -> str:
        return f'rdf:resource="{OBO}X_{rng.randrange(classes)}"'

    def entry(id: int) -> str:
        texts = [("obo:IAO_0000115", f"{OBO}IAO_0000115", name(25))]
        texts += [("in:hasExactSynonym", f"{OBO_IN_OWL}hasExactSynonym", name()) for _ in range(4)]
        described = [
            f"<rdfs:subClassOf {some_class()}/>",
            f'<rdfs:subClassOf><owl:Restriction><owl:onProperty rdf:resource="{OBO}BFO_0000050"/>',
            f"<owl:someValuesFrom {some_class()}/></owl:Restriction></rdfs:subClassOf>",
            *(f"<{tag}>{text}</{tag}>" for tag, _, text in texts),
            *(f"<in:hasDbXref>{prefix}:{id}</in:hasDbXref>" for prefix in ("MESH", "UMLS", "NCIT")),
            "<owl:deprecated>true</owl:deprecated>" * (id % 10 == 0),
            f"<rdfs:label>{name()}</rdfs:label></owl:Class>",
        ]
        elements = [[f'<owl:Class rdf:about="{OBO}X_{id}">', *described]]
        for _, property, text in texts:
            axiom = [
                f'<owl:Axiom><owl:annotatedSource rdf:resource="{OBO}X_{id}"/>',
                f'<owl:annotatedProperty rdf:resource="{property}"/>',
                f"<owl:annotatedTarget>{text}</owl:annotatedTarget>",
                f"<in:hasDbXref>PMID:{id}</in:hasDbXref>",
                f'<in:hasSynonymType rdf:resource="{OBO}OMO_0003012"/></owl:Axiom>',
            ]
            elements.append(axiom)
        return "".join("    " + "\n        ".join(lines) + "\n" for lines in elements)

    prefixes = {"rdf": RDF, "rdfs": RDFS, "owl": OWL, "obo": OBO, "in": OBO_IN_OWL}
    with (folder / "x.owl").open("w", encoding="utf-8") as file:
        declared = " ".join(f'xmlns:{prefix}="{iri}"' for prefix, iri in prefixes.items())
        file.write(f"<rdf:RDF {declared}>\n")
        file.writelines(map(entry, range(classes)))
        file.write("</rdf:RDF>\n")


def _write(file: Path, header: str, lines: Iterable[str]) -> None:
    with file.open("w", encoding="utf-8") as out:
        out.write("\t".join(header.split()) + "\n")
        out.writelines(f"{line}\n" for line in lines)
