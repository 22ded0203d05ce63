"""A damaged cache is made again, and a damaged stored linker is an error."""

import random
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest

import keblm_ray
from keblm_ray.errors import DamageError
from keblm_ray.linking.calibration_fit import calibrate
from keblm_ray.linking.dictionary import Dictionary, LabelledText
from keblm_ray.linking.saved_linker import SavedLinker
from keblm_ray.sources.dictionaries import name_source
from keblm_ray.store import Location
from tests.linking.test_meaning import spelling_linker

NAMES = "concept_id,name\nK1,Big kidney stage IV\nH2,small heart .5 mg\nL3,sore liver\n"
MENTIONS = ["big kidneys stage 4", "small hearts", "sore liver"]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a.csv").write_text(NAMES)
    return tmp_path / "a.csv"


def flipped(content, rng):
    place = rng.randrange(len(content))
    return content[:place] + bytes([content[place] ^ 1 << rng.randrange(8)]) + content[place + 1 :]


def test_each_damaged_file_of_the_cache_is_made_again(runs, file, tmp_path):
    rng, expected = random.Random(0), keblm_ray.load(runs()).decide(MENTIONS, file)
    files = {x: x.read_bytes() for x in tmp_path.glob("cache/dictionaries/**/*.*")}
    assert {x.suffix for x in files} == {".arrow", ".parquet", ".json", ".crc32"}
    for number, (damaged, content) in enumerate(sorted(files.items())):
        is_cut = number % 4 == 3
        damaged.write_bytes(content[:3] if is_cut else flipped(content, rng))
        assert keblm_ray.load(runs()).decide(MENTIONS, file) == expected
        assert damaged.read_bytes() == content


def test_an_open_linker_outlives_its_cache(model, file, tmp_path, monkeypatch):
    monkeypatch.setattr("keblm_ray.linking.storage.BYTES_HELD", 0)
    expected = model.link(MENTIONS, file)
    [vectors] = tmp_path.glob("cache/**/*.arrow")
    vectors.write_bytes(b"")
    assert model.link(MENTIONS, file) == expected
    shutil.rmtree(tmp_path / "cache")
    assert model.link(MENTIONS, file) == expected


def store(dictionary, folder):
    """Returns a function that opens the stored linker, as that of a model in `folder`."""
    current = dictionary.respelt()
    SavedLinker(
        **{"model": "m", "dictionary": dictionary.fingerprint, "described": "", "split": "dev"},
        **{"top1": 0.5, "splitting": "none", "used_documents": False},
        calibration=calibrate(spelling_linker(current)),
    ).store(dictionary, Location.of(folder))
    manifest = SimpleNamespace(fingerprint="m")
    saved = SimpleNamespace(folder=Location.of(folder) / "model", manifest=manifest)
    return lambda: SavedLinker.beside(saved).load_dictionary(saved, True)


def test_any_flipped_bit_in_a_stored_linker_is_an_error(file, tmp_path):
    dictionary, rng = Dictionary.read([name_source(file)], True), random.Random(0)
    load = store(dictionary, tmp_path)
    assert load().names.equals(dictionary.names)
    for damaged in sorted(Path(tmp_path, "linker").iterdir()):
        content = damaged.read_bytes()
        for _ in range(40):
            damaged.write_bytes(flipped(content, rng))
            with pytest.raises(DamageError, match=f"{damaged.name} .* finetune again"):
                load()
        damaged.write_bytes(content)


def test_a_linker_that_was_stored_in_another_spelling_answers_in_todays(file, tmp_path):
    """The tables are as format 2 wrote them."""
    today = Dictionary.read([name_source(file)], True).plus([LabelledText("HER2+", ("L3",))])
    texts = ["big kidney stage iv", "small heart 5 mg", "sore liver", "her2"]
    names = today.names.drop_columns("quantities").set_column(2, "text", [texts])
    refused = pa.table({"text": ["dose 2 5 mg"]})
    load = store(replace(today, names=names.replace_schema_metadata(), refused=refused), tmp_path)
    for _ in ("spelt again", "cached"):
        assert load().names.equals(today.names)
        mentions = ["big kidney stage 4", "small heart 5 mg", "HER2+", "HER2-", "Dose 2.5 mg"]
        found = [matches[0] for matches in spelling_linker(load()).match(mentions, 1)]
        assert [x.is_equal for x in found] == [True, False, True, False, False]
        assert [x.refusals for x in found] == [0, 0, 0, 0, 1]
