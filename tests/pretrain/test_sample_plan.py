"""`keblm check` on sources that are too large to prepare for it."""

import shutil
from types import SimpleNamespace

import pytest

from benchmarks import generate
from benchmarks.corpus import build_here
from benchmarks.generate_releases import write_omop, write_owl, write_rf2
from keblm_ray.cli.summaries import print_check
from keblm_ray.cluster.capacity import Capacity
from keblm_ray.cluster.nodes import Node
from keblm_ray.data import sampling
from keblm_ray.data.prepared_source import PlannedInput, PreparedSource
from keblm_ray.data.shards import KeyRange
from keblm_ray.errors import InputError
from keblm_ray.pretrain import dry_run, sample_plan
from keblm_ray.pretrain.sample_plan import SamplePlan
from keblm_ray.runs.stage import Timing
from keblm_ray.sources.obo import Obo
from keblm_ray.sources.omop import Omop
from keblm_ray.sources.snomed import Snomed
from keblm_ray.sources.umls import Umls
from keblm_ray.store import Location

RECIPE = """\
backbone: backbone
method: keblm
sources:
  umls: {format: umls, path: umls}
  pubmed: {format: pubmed, path: pubmed}
  terms: {format: obo, path: terms.obo}
adapters:
  descriptions: {objective: descriptions, sources: [terms], batch_size: 8}
  relations: {objective: relations, sources: [umls], batch_size: 8, steps: 5000}
  synonyms: {objective: synonyms, sources: [umls], batch_size: 8}
consolidate: {sources: [pubmed], batch_size: 8}
"""


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(sampling, "BYTES_OF_AN_INPUT", 8000)
    monkeypatch.setattr("keblm_ray.sources.reading.blocks.BLOCK_BYTES", 8000)
    monkeypatch.setattr("keblm_ray.sources.tables.BATCH", 50)


@pytest.fixture
def large(project, monkeypatch):
    monkeypatch.setattr(generate, "ABSTRACTS_IN_A_FILE", 20)
    generate.write_umls(project.folder / "umls", 400)
    generate.write_pubmed(project.folder / "pubmed", 240)
    (project.folder / "recipe.yaml").write_text(RECIPE)
    size = (project.folder / "terms.obo").stat().st_size
    monkeypatch.setattr(sample_plan, "MOST_BYTES_TO_PREPARE", size + 1)
    return project


@pytest.fixture
def check(without_ray, monkeypatch):
    """Prepares in this process, and has each stage report 1,000 tokens a second."""

    def run_stages(stages, tick):
        for entry in stages:
            assert entry.stage.store.counts().train
            timing = Timing(device="CPU", tokens_per_second=1000, peak_bytes=1, notes=[])
            timing.write(entry.stage.timing_file)
            entry.state = "done"

    monkeypatch.setattr(
        "keblm_ray.pretrain.pipeline._capacity", lambda *_: Capacity([Node(8, 0)], "cpu", 1)
    )
    monkeypatch.setattr("keblm_ray.pretrain.pipeline.share_backbone", lambda *_: None)
    monkeypatch.setattr(dry_run, "_check_nodes", lambda *_: 1)
    monkeypatch.setattr(dry_run, "Supervisor", lambda *_: SimpleNamespace(run_stages=run_stages))
    return lambda plan: dry_run.check(plan, lambda _: None)


def test_a_check_keeps_nothing_of_a_sample_and_gives_minutes_only_for_known_steps(
    large, check, capsys
):
    found, plan = check(large.opened()), large.plan()
    assert [name for name, tables in plan.tables.items() if tables.is_done] == ["terms"]
    assert [data.name for data in plan.datasets if data.store.is_done] == ["descriptions"]
    assert [len(list((large.out / x).iterdir())) for x in ("parsed", "tables", "examples")] == [
        1
    ] * 3
    assert not plan.run.checks.exists()
    print_check(found)
    assert "only a sample of pubmed and umls" in capsys.readouterr().out

    large.prepared()
    whole = check(large.plan())
    assert (found.seconds, whole.seconds > 0, whole.samples) == (None, True, ())
    minutes = {stage.name: stage.estimate for stage in found.stages if stage.estimate}
    assert list(minutes) == ["descriptions", "relations"]
    for stage in whole.stages[:2]:
        assert minutes[stage.name].seconds == pytest.approx(stage.estimate.seconds, rel=0.1)


def test_all_is_prepared_if_the_sample_is_smaller_than_a_batch(large, check):
    plan = large.opened("adapters.synonyms.batch_size=400")
    assert check(plan).samples == ()
    assert not plan.example_builds()


def test_a_fault_in_the_sample_is_told_at_once(large, check):
    (large.folder / "umls/MRDEF.RRF").write_text("C0000001|only two|\n")
    with pytest.raises(InputError, match=r"MRDEF\.RRF, line 1"):
        check(large.opened())
    assert not (large.out / "tables").exists()


def test_a_stage_that_has_trained_is_not_rehearsed_on_a_sample(large):
    assert SamplePlan.of(large.plan())
    large.prepared().adapters[1].checkpoint_file.write_bytes(b"")
    shutil.rmtree(large.out / "tables")
    assert not SamplePlan.of(large.plan())


@pytest.mark.parametrize(
    ("kind", "write"),
    [(Umls, generate.write_umls), (Omop, write_omop), (Snomed, write_rf2), (Obo, write_owl)],
)
def test_a_sample_has_some_rows_of_each_table_and_no_others(tmp_path, kind, write):
    (folder := tmp_path / "release").mkdir()
    write(folder, 500)
    source, out = kind(path=str(folder)), Location.of(tmp_path / "run")
    inputs = [PlannedInput.of(files, "", out / "parsed", False) for files in source.inputs()]
    sample = sampling.sampled(PreparedSource(source, inputs, out / "tables"), 10**9, out)
    build_here([sample.build()])
    for name in ("names", "triples"):
        found = sample.shards()[name].read(KeyRange()).drop_columns("key").to_pylist()
        assert set() < set(map(str, found)) < set(map(str, source.read().tables[name].to_pylist()))
