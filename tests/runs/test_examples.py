import random
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from keblm_ray.data import shards
from keblm_ray.errors import InputError
from keblm_ray.runs import examples
from tests.ontology import write_ontology


def contents(stage):
    store = stage.store
    return store.train(np.arange(store.counts().train)), store.held_out(), store.lookup()


def test_the_order_of_a_file_leaves_no_trace(project):
    first = project.prepared()
    write_ontology(project.folder, shuffle=random.Random(0).shuffle)
    second = project.prepared("adapters.relations.sources=[diseases, terms]")
    for one, other in zip(first.stages, second.stages, strict=True):
        assert one.store != other.store
        assert contents(one) == contents(other)


def test_rows_are_found_across_files_and_row_groups(project, monkeypatch):
    monkeypatch.setattr(examples, "ROW_GROUP", 16)
    monkeypatch.setattr(shards, "PARTITION_BYTES", 4000)
    store = project.stage("synonyms").store
    files = range(len(store.counts().files))
    assert len(files) > 3
    everything = pa.concat_tables(store.train_file(index).read_table() for index in files)
    for seed in range(10):
        rows = np.random.default_rng(seed).integers(len(everything), size=8)
        assert store.train(rows) == everything.take(rows)


def test_annotations_alone_take_their_names_from_the_ontology(project):
    stage = project.stage("relations", "adapters.relations.sources=[diseases]")
    train, held_out, lookup = contents(stage)
    texts = stage.objective.texts(train, lookup) + stage.objective.texts(held_out, lookup)
    assert len(texts) == 48 * 3
    assert all(" has phenotype " in text for text in texts)
    assert "kidney syndrome 0 has phenotype Hypoplastic renal" in texts


def test_annotations_beside_another_ontology_are_not_silently_dropped(project):
    (project.folder / "other.obo").write_text("[Term]\nid: Y:1\nname: other\n")
    other = "sources.other={format: obo, path: other.obo}"
    with pytest.raises(InputError, match=r"diseases\.hpoa: no triple has a name"):
        project.prepared(other, "adapters.relations.sources=[other, diseases]")


def test_a_process_reads_each_files_footer_once(shared_project):
    store = shared_project().stage("synonyms").store
    first = store.train(np.arange(5))
    with patch("pyarrow.parquet.ParquetFile", side_effect=pq.ParquetFile) as opened:
        assert store.train(np.arange(5)) == first
    assert opened.call_args.kwargs["metadata"] == pq.read_metadata(store.train_file(0).path)
