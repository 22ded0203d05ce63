"""Commands that give each GPU one model, as jobs on an autoscaling cluster with files in S3."""

import pyarrow as pa
import pytest

import keblm_ray
from keblm_ray.inference.texts import TEXTS_AT_ONCE
from keblm_ray.store import Location
from tests.ontology import WORDS
from tests.tasks.corpora import SPLITS, predictions, write_tasks

pytestmark = pytest.mark.slow


@pytest.mark.cluster
def test_a_corpus_is_linked_on_nodes_that_the_autoscaler_adds(autoscaled):
    run, files = autoscaled, autoscaled.files
    mentions = [WORDS[n % len(WORDS)] for n in range(2 * TEXTS_AT_ONCE + 1)]
    (files / "mentions/a.txt").write_bytes("\n".join(mentions).encode())
    command = ["link", files / "backbone", "--dictionary", files / "terms.obo"]
    run.submit_command(*command, "--corpus", files / "mentions", "--out", run.out)
    assert "on 3 × 1 GPU" in run.ends(0)

    parts = [name for name in run.out.files() if name.startswith("part-")]
    found = pa.concat_tables((run.out / name).read_table() for name in parts).to_pydict()
    assert found["mention"] == mentions
    model = keblm_ray.load(run.project.folder / "backbone")
    expected = model.link(mentions, run.project.folder / "terms.obo")
    assert [own[0]["concept_id"] for own in found["candidates"]] == [
        own[0].concept_id for own in expected
    ]


@pytest.mark.cluster
def test_trials_give_on_added_nodes_what_they_give_one_by_one(autoscaled):
    run, files, folder = autoscaled, autoscaled.files, autoscaled.project.folder
    write_tasks(folder)
    Location.of(folder).copy_to(files)
    grid = "seed=[0, 1]", "epochs=2"
    command = "finetune", files / "pairs.yaml", "--model", files / "backbone"
    splits = [f"{split}={files}/pairs-{split}.tsv" for split in SPLITS]
    run.submit_command(*command, "--out", run.out, *splits, *grid)
    assert "2 to run on Ray" in run.ends(0)
    assert run.cluster.gpus() > 0

    run.project.keblm(
        "finetune", "pairs.yaml", "--model", "backbone", "--out", "out", *grid, "workers=1"
    )
    with run.out.downloaded() as there:
        assert predictions(there, seed=1) == predictions(folder / "out", seed=1)
