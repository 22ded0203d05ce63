"""An invented ontology and its annotations, regular enough for a tiny model to learn from."""

import itertools
import random

# Each quality and each part has a formal word and a plain one.
QUALITIES = [
    ("enlarged", "big"), ("hypoplastic", "small"), ("absent", "missing"), ("inflamed", "sore"),
    ("curved", "bent"), ("rigid", "stiff"), ("pale", "white"), ("fused", "joined"),
    ("thin", "narrow"), ("thick", "wide"), ("duplicated", "double"), ("fragile", "weak"),
]  # fmt: skip
PARTS = [
    ("renal", "kidney"), ("cardiac", "heart"), ("hepatic", "liver"), ("ocular", "eye"),
    ("nasal", "nose"), ("dental", "tooth"), ("cranial", "skull"), ("dermal", "skin"),
    ("digital", "finger"), ("lingual", "tongue"), ("gastric", "stomach"), ("costal", "rib"),
]  # fmt: skip
WORDS = [word for pair in QUALITIES + PARTS for word in pair]

HPOA_HEADER = (
    "database_id\tdisease_name\tqualifier\thpo_id\treference\tevidence\tonset\tfrequency\tsex\t"
    "modifier\taspect\tbiocuration"
)


def term_id(quality, part):
    return f"XP:{quality:03}{part:03}"


def stanzas():
    yield from (f"[Term]\nid: XP:{p}\nname: {formal}" for p, (formal, _) in enumerate(PARTS))
    for (q, quality), (p, part) in itertools.product(enumerate(QUALITIES), enumerate(PARTS)):
        yield "\n".join(
            [
                "[Term]",
                f"id: {term_id(q, p)}",
                f"name: {quality[0].capitalize()} {part[0]}",
                f'def: "The {part[1]} is {quality[1]}." []',
                f"comment: A {quality[0]} {part[1]} is a {quality[1]} {part[1]}{' .' * (q + p)}",
                f'synonym: "{quality[1]} {part[1]}" EXACT []',
                f'synonym: "{quality[0]} {part[1]}" EXACT []',
                f"is_a: XP:{p} ! {part[0]}",
            ]
        )


def annotation(disease, name, term, qualifier="", frequency="", aspect="P"):
    cells = [disease, name, qualifier, term, "PMID:1", "PCS", "", frequency, "", "", aspect, "x"]
    return "\t".join(cells)


def annotations():
    rng = random.Random(0)
    for number in range(48):
        part = number % len(PARTS)
        for quality in rng.sample(range(4), 3):
            name = f"{PARTS[part][1]} syndrome {number}"
            yield annotation(f"XD:{number}", name, term_id(quality, part))


def write_ontology(folder, shuffle=None):
    terms, rows = list(stanzas()), list(annotations())
    if shuffle:
        shuffle(terms)
        shuffle(rows)
    header = "format-version: 1.2\ndefault-namespace: phenotype"
    (folder / "terms.obo").write_text("\n\n".join([header, *terms]) + "\n")
    (folder / "diseases.hpoa").write_text("\n".join(["#invented", HPOA_HEADER, *rows]) + "\n")
