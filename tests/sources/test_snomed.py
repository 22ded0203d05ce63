"""An invented release in RF2."""

import random

import pytest

from keblm_ray.config.settings import validate
from keblm_ray.errors import InputError
from keblm_ray.sources.dictionaries import name_source
from keblm_ray.sources.snomed import Snomed
from tests.sources.readings import rows_of, zipped

FULL, SYNONYM, DEFINITION = "900000000000003001", "900000000000013009", "900000000000550004"
US, GB = "900000000000509007", "900000000000508004"
PREFERRED, ACCEPTABLE = "900000000000548007", "900000000000549004"
DESCRIPTION = "conceptId languageCode typeId term"
FILES = {
    "sct2_Concept_{}": ("definitionStatusId", [(id, id != 3, 0) for id in range(1, 6)]),
    "sct2_Description_{}-en": (
        DESCRIPTION,
        [
            (10, False, 1, "en", SYNONYM, "Retired name"),
            (11, True, 1, "en", FULL, "Edema (of leg) (finding)"),
            (12, True, 1, "en", SYNONYM, '"Dropsy'),
            (13, True, 1, "en", SYNONYM, "Oedema"),
            (14, True, 1, "en", SYNONYM, "Edema"),
            (15, True, 1, "es", SYNONYM, "Hinchazón"),
            (20, True, 2, "en", FULL, "Leg (body structure)"),
            (30, True, 3, "en", FULL, "Retired concept (finding)"),
            (40, True, 4, "en", FULL, "Finding site (attribute)"),
            (50, True, 5, "en", FULL, "Due to (attribute)"),
        ],
    ),
    "sct2_TextDefinition_{}-en": (DESCRIPTION, [(16, True, 1, "en", DEFINITION, "Fluid (much)")]),
    "sct2_Relationship_{}": (
        "sourceId destinationId typeId",
        [
            *((1, True, 1, 2, 4), (2, True, 1, 2, 5), (3, True, 4, 5, 116680003)),
            *((4, False, 2, 1, 116680003), (5, True, 1, 3, 116680003), (6, True, 1, 2, 99)),
        ],
    ),
    "sct2_StatedRelationship_{}": ("sourceId destinationId typeId", [(9, True, 2, 5, 116680003)]),
    "der2_cRefset_Language{}-en": (
        "refsetId referencedComponentId acceptabilityId",
        [
            *(("a", False, US, 12, PREFERRED), ("b", True, US, 13, ACCEPTABLE)),
            *(("c", True, GB, 13, PREFERRED), ("d", True, US, 14, PREFERRED)),
            ("e", True, US, 11, PREFERRED),
        ],
    ),
    "der2_cRefset_Association{}": (
        "refsetId referencedComponentId targetComponentId",
        [("f", True, 900000000000526001, 3, 1), ("g", True, 900000000000523009, 3, 2)],
    ),
}
EXPECTED = {
    "concepts": [
        *(("1", "Edema", ["finding"]), ("2", "Leg", ["body structure"])),
        *(("4", "Finding site", ["attribute"]), ("5", "Due to", ["attribute"])),
    ],
    "names": [
        *(("1", name) for name in ('"Dropsy', "Edema", "Edema (of leg)", "Oedema")),
        *(("2", "Leg"), ("4", "Finding site"), ("5", "Due to")),
    ],
    "descriptions": [("1", "Fluid (much)")],
    "triples": [("1", "due to", "2"), ("1", "has finding site", "2"), ("4", "is a", "5")],
    "xrefs": [("1", "alternative", "3")],
}


def release(type, rng=None):
    """With `rng`, each row also has an earlier state, which is the opposite."""
    files = {}
    for name, (columns, rows) in FILES.items():
        lines = [(id, 20200131, int(active), 7, *rest) for id, active, *rest in rows]
        if rng:
            lines += [(id, 20020131, 1 - active, *rest) for id, _, active, *rest in lines]
            rng.shuffle(lines)
        header = f"id effectiveTime active moduleId {columns}".split()
        text = "".join("\t".join(map(str, line)) + "\r\n" for line in [header, *lines])
        files[f"SnomedCT/{type}/{name.format(type)}_INT_20200131.txt"] = text
    return files


def read(tmp_path, files, **keys):
    return validate(Snomed, {"path": zipped(tmp_path / "x.zip", files), **keys}).read()


def in_order(reading):
    return {name: sorted(rows) for name, rows in rows_of(reading).items()}


def test_the_snapshot_is_chosen_and_only_its_active_rows_count(tmp_path):
    reading = read(tmp_path, release("Snapshot") | dict.fromkeys(release("Full"), "not read"))
    assert in_order(reading) == EXPECTED
    assert reading.tally.suspicious == {"relationship whose type has no name in these files": 1}
    assert in_order(name_source(tmp_path / "x.zip").read())["concepts"] == EXPECTED["concepts"]


@pytest.mark.parametrize("seed", range(10))
def test_a_full_release_gives_its_snapshot(tmp_path, seed):
    assert in_order(read(tmp_path, release("Full", random.Random(seed)))) == EXPECTED


def test_an_extension_may_retire_what_the_edition_has(tmp_path):
    extension = "id\teffectiveTime\tactive\tmoduleId\tdefinitionStatusId\n2\t20210131\t0\t8\t0\n"
    files = release("Snapshot") | {"ours/sct2_Concept_Snapshot_AA1000_20210131.txt": extension}
    assert [id for id, *_ in in_order(read(tmp_path, files))["concepts"]] == ["1", "4", "5"]


@pytest.mark.parametrize(
    ("keys", "name"), [({"language_set": int(GB)}, "Oedema"), ({"language": "es"}, "Hinchazón")]
)
def test_the_preferred_term_follows_the_language(tmp_path, keys, name):
    reading = read(tmp_path, release("Snapshot"), **keys)
    assert in_order(reading)["concepts"][0] == ("1", name, ["finding"])


def test_descriptions_alone_are_read_with_a_warning(tmp_path):
    files = {name: text for name, text in release("Snapshot").items() if "_Description" in name}
    reading = read(tmp_path, files)
    assert "Retired name" not in reading.tables["names"]["name"].to_pylist()
    assert "without its file of concepts" in str(reading.tally.doubts)


@pytest.mark.parametrize(
    ("type", "old", "new", "keys", "message"),
    [
        ("Delta", "", "", {}, "only the changes since a release"),
        ("Snapshot", "", "", {"language_set": "1"}, f"language_set: the release has {GB}, {US}"),
        ("Snapshot", "", "", {"language": "de"}, "language: the release has only en, es"),
        ("Snapshot", "\t1\tes", "\t1.1E+17\tes", {}, "line 7: conceptId is not a whole number"),
        ("Snapshot", "\t0\t7", "\tno\t7", {}, "line 4: active is neither 1 nor 0"),
    ],
)
def test_a_fault_is_named(tmp_path, type, old, new, keys, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, {name: x.replace(old, new) for name, x in release(type).items()}, **keys)
