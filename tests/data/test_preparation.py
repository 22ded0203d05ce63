"""From generated UMLS and PubMed files to batches, in partitions of a few kilobytes."""

import gzip
import hashlib
import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest

from benchmarks import generate
from benchmarks.corpus import build_here
from keblm_ray.data import shards
from keblm_ray.data.batches import Order
from keblm_ray.data.shards import KeyRange, run_builds
from keblm_ray.errors import InputError
from keblm_ray.linking.dictionary_cache import cached_dictionary
from keblm_ray.pretrain.plan import table_builds
from keblm_ray.runs import examples
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.store import Location
from tests.sources.test_pubmed import article, articles

RECIPE = """\
backbone: backbone
method: keblm
sources:
  umls: {format: umls, path: umls}
  pubmed: {format: pubmed, path: pubmed}
  terms: {format: obo, path: terms.obo}
adapters:
  descriptions: {objective: descriptions, per_concept: 6, held_out: {limit: 20}}
  relations: {objective: relations, sources: [umls], held_out: {limit: 20}}
  synonyms: {objective: synonyms, sources: [umls], held_out: {limit: 20}}
"""


@pytest.fixture
def corpus(project, monkeypatch):
    monkeypatch.setattr(generate, "ABSTRACTS_IN_A_FILE", 100)
    generate.write_umls(project.folder / "umls", 600)
    generate.write_pubmed(project.folder / "pubmed", 400)
    (project.folder / "recipe.yaml").write_text(RECIPE)
    return project


@pytest.fixture
def small_partitions(monkeypatch):
    monkeypatch.setattr(shards, "PARTITION_BYTES", 60_000)
    monkeypatch.setattr(shards, "ROW_GROUP_BYTES", 4000)
    monkeypatch.setattr(shards, "TASKS", 3)
    monkeypatch.setattr(examples, "ROW_GROUP", 64)


def contents(plan):
    stores = {stage.name: stage.store for stage in plan.stages}
    return {
        name: (s.train(np.arange(s.counts().train)), s.held_out(), s.lookup(), s.counts().dropped)
        for name, s in stores.items()
    }


def jobs_of(project, *overrides, stop_after=None):
    """Prepares, and counts the jobs by kind."""
    plan, done = project.plan(*overrides), Counter()

    def run(jobs):
        for job in jobs:
            if done.total() == stop_after:
                raise InterruptedError
            job()
            done[getattr(job, "func", job).__name__.strip("_")] += 1

    run_builds(table_builds(plan.tables).values(), run)
    run_builds(plan.example_builds().values(), run)
    return done


def test_many_partitions_give_what_one_gives(corpus, request):
    whole = contents(corpus.prepared())
    shutil.rmtree(corpus.out)
    request.getfixturevalue("small_partitions")
    plan = corpus.prepared()
    assert contents(plan) == whole
    assert all(len(stage.store.counts().files) > 1 for stage in plan.stages)

    for tables in (plan.tables["umls"], plan.tables["pubmed"]):
        reading, counts = tables.source.read(), tables.counts()
        assert counts.partitions > 3
        assert counts.tally == reading.tally
        for name, table in reading.tables.items():
            stored = tables.shards()[name].read(KeyRange()).drop_columns("key")
            assert sorted(map(str, stored.to_pylist())) == sorted(map(str, table.to_pylist()))


@pytest.mark.usefixtures("small_partitions")
def test_a_batch_shows_neither_the_order_of_the_files_nor_of_the_sources(corpus):
    plan = corpus.prepared("consolidate.sources=[pubmed]")
    documents = plan.tables["pubmed"].source.read().tables["documents"]
    texts = documents["text"].to_pylist()

    def batches(stage):
        store = stage.store
        order = Order(store.counts().train, examples.ROW_GROUP, seed=0)
        return [store.train(order.rows(start, start + 64)) for start in range(0, 320, 64)]

    for batch in batches(plan.final):
        # A long document is split into passages, with a sentence on each line.
        starts = [text.partition("\n")[0] for text in batch["text"].to_pylist()]
        own = [next(n for n, text in enumerate(texts) if start in text) for start in starts]
        assert {place // 100 for place in own} == {0, 1, 2, 3}
        assert abs(np.corrcoef(own, range(64))[0, 1]) < 0.4
    for stage in (plan.adapters[0], plan.adapters[2]):
        for batch in batches(stage):
            ids = batch["concept_id"].to_pylist()
            numbers = [int(id.removeprefix("umls/C")) for id in ids if id.startswith("umls/")]
            assert len(set(ids)) > 45
            assert np.std(numbers) == pytest.approx(600 / 12**0.5, rel=0.25)
            assert stage.name == "synonyms" or 0 < len(ids) - len(numbers) < 16


@pytest.mark.usefixtures("small_partitions")
@pytest.mark.parametrize("share", [0.03, 0.2, 0.4, 0.7, 0.99])
def test_an_interrupted_preparation_does_only_the_jobs_that_are_left(corpus, share):
    total, expected = jobs_of(corpus).total(), contents(corpus.plan())
    shutil.rmtree(corpus.out)
    with pytest.raises(InterruptedError):
        jobs_of(corpus, stop_after=int(share * total))
    assert jobs_of(corpus).total() == total - int(share * total)
    assert contents(corpus.plan()) == expected
    assert not jobs_of(corpus)
    assert not list(corpus.out.rglob("scratch"))


@pytest.mark.usefixtures("small_partitions")
def test_a_task_that_dies_keeps_the_partitions_that_it_has_finished(corpus, monkeypatch):
    """Every file is then as if each partition had had a task of its own, as it once did."""

    def stored():
        files = (file for file in corpus.out.rglob("*") if file.is_file())
        return {file: file.read_bytes() for file in files}

    with monkeypatch.context() as patch:
        patch.setattr(shards, "TASKS", 10_000)
        corpus.prepared()
    expected, written, write = stored(), Counter(), Location.write_table
    shutil.rmtree(corpus.out)
    deaths = [r"tables/\w+/00001-of", r"scratch/00001-of", r"train-00001"]

    def dying(file, *arguments, **options):
        if deaths and re.search(deaths[0], file.path):
            raise InterruptedError(deaths.pop(0))
        written[file.path] += 1
        write(file, *arguments, **options)

    monkeypatch.setattr(Location, "write_table", dying)
    while deaths:
        with pytest.raises(InterruptedError):
            corpus.prepared()
    corpus.prepared()
    assert stored() == expected
    assert set(written.values()) == {1}


def test_an_update_file_is_the_only_one_that_is_parsed(corpus):
    assert jobs_of(corpus)["parse"] == 4 + 4 + 1
    update = articles(
        article(1, "Revised.", "Text."), "<DeleteCitation><PMID>2</PMID></DeleteCitation>"
    )
    (corpus.folder / "pubmed" / "pubmed00n0005.xml.gz").write_bytes(gzip.compress(update.encode()))
    assert jobs_of(corpus) == dict.fromkeys(
        ["parse", "settle", "index", "make", "shuffle", "finish"], 1
    )
    documents = corpus.plan().tables["pubmed"].shards()["documents"].read(KeyRange()).to_pydict()
    texts = dict(zip(documents["doc_id"], documents["text"], strict=True))
    assert (len(texts), texts["1"], "2" in texts) == (399, "Revised. Text.", False)


@pytest.mark.usefixtures("small_partitions")
def test_a_bad_file_is_an_error_or_else_is_skipped_whole_and_listed(corpus, monkeypatch):
    monkeypatch.setattr("keblm_ray.sources.tables.BATCH", 10)
    file = corpus.folder / "pubmed" / "pubmed00n0002.xml.gz"
    file.write_bytes(file.read_bytes()[:-2000])
    with pytest.raises(InputError, match=r"pubmed00n0002\.xml\.gz"):
        corpus.prepared()

    tables = corpus.prepared("sources.pubmed.skip_bad_files=true").tables["pubmed"]
    counts = tables.counts()
    assert (counts.rows, counts.tally.records) == ({"documents": 300}, 300)
    assert [str(file) in problem for problem in counts.tally.skipped] == [True]
    assert tables.source.read().tally == counts.tally
    with pytest.raises(InputError, match=r"pubmed00n0002\.xml\.gz"):
        corpus.prepared()


def joined_gzip(file, middle):
    """As `cat` joins three. Its size and its ends do not depend on `middle`."""
    filler = [f"{each:x}" for each in np.random.default_rng(0).integers(2**62, size=5000)]
    stanzas = "".join(f"[Term]\nid: A:{name}\nname: {name}\n\n" for name in filler)
    parts = stanzas, f"[Term]\nid: B:1\nname: {middle}\n\n", stanzas.replace("A:", "C:")
    file.write_bytes(b"".join(gzip.compress(each.encode(), 0, mtime=0) for each in parts))


def test_a_change_in_one_member_of_a_gzip_file_is_seen_and_a_touch_is_not(project):
    file, key = project.folder / "joined.obo.gz", "sources.terms.path=joined.obo.gz"

    def prepared(middle):
        joined_gzip(file, middle)
        tables = project.plan(key).tables["terms"]
        build_here([tables.build()])
        assert middle in tables.shards()["names"].read(KeyRange())["name"].to_pylist()
        assert middle in cached_dictionary([tables.source], True).names["text"].to_pylist()
        return tables.folder

    first = prepared("old")
    assert prepared("old") == first
    assert (second := prepared("new")) != first
    shutil.rmtree(project.out / "parsed")
    assert prepared("new") == second
    assert prepared("old") == first


def test_parsing_hashes_a_gzip_file_without_reading_it_twice(project, monkeypatch):
    joined_gzip(file := project.folder / "joined.obo.gz", "x")
    tables = project.plan("sources.terms.path=joined.obo.gz").tables["terms"]
    monkeypatch.setattr(Location, "digest", lambda _: pytest.fail("it was read again"))
    build_here([tables.build()])
    read = json.loads(next(project.out.glob("gzip-digests/*")).read_bytes())
    assert read["digests"] == [hashlib.sha256(file.read_bytes()).hexdigest()]


def test_a_source_that_is_saved_after_the_plan_is_not_stored_as_the_planned_one(project):
    file, tables = project.folder / "terms.obo", project.plan().tables["terms"]
    planned = file.read_text()
    file.write_text("[Term]\nid: X:1\nname: other\n")
    with pytest.raises(InputError, match=r"terms\.obo has changed since the command began"):
        build_here([tables.build()])
    file.write_text(planned)
    rows = project.prepared().tables["terms"].counts().rows
    assert rows["names"] == len(tables.source.read().tables["names"]) > 1


def test_a_changed_bit_in_a_table_is_named_as_it_is_read(project):
    [(file, _)] = (names := project.prepared().tables["terms"].shards()["names"]).files
    content = bytearray(file.read_bytes())
    keys = file.from_table(lambda table: table.metadata.row_group(0).column(2))
    content[keys.data_page_offset + keys.total_compressed_size // 2] ^= (
        1  # Among the keys, which do not compress.
    )
    file.write_bytes(content)
    with pytest.raises(InputError, match=f"{file} is missing or damaged"):
        names.read(KeyRange())


def test_a_skipped_file_is_read_once_it_is_mended(corpus):
    """Its size and its ends are the same, as after a second download."""
    generate.ABSTRACTS_IN_A_FILE = 2000  # The fixture restores it.
    generate.write_pubmed(corpus.folder / "pubmed", 2000)
    file = corpus.folder / "pubmed" / "pubmed00n0001.xml.gz"
    whole, middle = file.read_bytes(), file.stat().st_size // 2
    file.write_bytes(whole[:middle] + bytes(100) + whole[middle + 100 :])
    skip, damaged = "sources.pubmed.skip_bad_files=true", InputFile(Location.of(file)).signature()
    first = corpus.prepared(skip)
    assert first.tables["pubmed"].counts().rows == {"documents": 300}
    assert not jobs_of(corpus, skip)

    file.write_bytes(whole)
    assert InputFile(Location.of(file)).signature() == damaged
    assert jobs_of(corpus, skip)["parse"] == 1
    second = corpus.plan(skip)
    assert second.tables["pubmed"].counts().rows == {"documents": 2000}
    assert second.final.fingerprint != first.final.fingerprint
    assert not jobs_of(corpus, skip)


@pytest.mark.usefixtures("small_partitions")
def test_generated_descriptions_give_away_nothing_that_another_stage_holds_out(corpus):
    """Although the others hold out their whole share, as they would of a small source."""
    ids = [f"C{number:07}" for number in range(600)]
    rows = (f"{id}|ENG|{ts}|L|PF|S|Y|A||||MSH|ET|D|{id}{ts}|0|N||\n" for id in ids for ts in "PS")
    (corpus.folder / "umls" / "MRCONSO.RRF").write_text("".join(rows))
    limits = [f"adapters.{name}.held_out.limit=1000" for name in ("relations", "synonyms")]
    plan = corpus.prepared("adapters.descriptions.per_concept=200", *limits)
    found, relations = contents(plan), plan.adapters[1].objective
    said = [
        re.findall(r"(C\d{7})([PS])", text) for text in found["descriptions"][0]["text"].to_pylist()
    ]

    pairs = {frozenset([words[0][0], words[-1][0]]) for words in said if words}
    train, held_out = (
        {
            frozenset(re.findall(r"C\d{7}", text))
            for text in relations.texts(table, found["relations"][2])
        }
        for table in found["relations"][:2]
    )
    assert len(held_out) > 10
    assert not pairs & held_out
    assert len(pairs & train) > 0.9 * len(train)
    synonyms = {words[0][0] for words in said if words and words[0][1] == "S"}
    queries = {name[:8].upper() for name in found["synonyms"][1]["name"].to_pylist()}
    assert len(queries) > 10
    assert not synonyms & queries
    assert len(synonyms) > 500


def test_a_few_rows_of_a_users_own_add_names_and_rename_nothing(project):
    ours = "sources.ours={format: table, path: ours.csv, namespace: obo}"
    before = contents(project.prepared())
    added = [f"adapters.{name}.sources=[ours, terms]" for name in ("descriptions", "synonyms")]
    (project.folder / "ours.csv").write_text("concept_id,name,text\nXP:000000,A big one,Ours.\n")
    after = contents(project.prepared(ours, *added))

    def texts(found):
        return {text for table in found["descriptions"][:2] for text in table["text"].to_pylist()}

    assert texts(after) == texts(before) | {"Enlarged renal: Ours."}
    assert "a big one" in str([table.to_pylist() for table in after["synonyms"][:2]])


@pytest.mark.parametrize(("namespace", "is_named"), [("table", False), ("pubchem", True)])
def test_ids_join_only_within_a_namespace(project, namespace, is_named):
    text = "The molecule is a thing that has quite a few words said about it"
    (project.folder / "m.tsv").write_text(
        "CID\tdescription\n" + "".join(f"{n}\t{text} {n}\n" for n in range(40))
    )
    (project.folder / "g.csv").write_text("concept_id,name,text\n7,GENE7,A gene.\n")
    sources = (
        "sources.m={format: chebi20, path: m.tsv}",
        f"sources.g={{format: table, path: g.csv, namespace: {namespace}}}",
    )
    plan = project.prepared(*sources, "adapters.descriptions.sources=[m, g]")
    texts = [t for table in contents(plan)["descriptions"][:2] for t in table["text"].to_pylist()]
    assert len(texts) == 41
    assert (f"GENE7: {text} 7" in texts) == is_named


def test_a_users_triples_take_their_names_from_another_file(project):
    (project.folder / "n.csv").write_text(
        "concept_id,name\n" + "".join(f"{n},n{n}\n" for n in range(30))
    )
    (project.folder / "t.csv").write_text(
        "head_id,relation,tail_id\n" + "".join(f"{n},precedes,{n + 1}\n" for n in range(30))
    )
    sources = [f"sources.{name}={{format: table, path: {name}.csv}}" for name in "tn"]
    with pytest.raises(InputError, match="t takes names for its ids from another source"):
        project.plan(sources[0], "adapters.relations.sources=[t]")

    plan = project.prepared(*sources, "adapters.relations.sources=[t]")
    train, held_out, lookup, dropped = contents(plan)["relations"]
    texts = {
        text
        for each in (train, held_out)
        for text in plan.adapters[1].objective.texts(each, lookup)
    }
    assert texts == {f"n{n} precedes n{n + 1}" for n in range(29)}
    assert dropped == {"a concept has no name": 1}
