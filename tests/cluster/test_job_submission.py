"""A whole run through `ray job submit`, which is how users start one on a cluster."""

import json

import pytest

import keblm_ray
from tests.cluster.machines import until

RECIPE = """\
backbone: backbone
sources:
  terms: {format: obo, path: terms.obo}
  diseases: {format: hpoa, path: diseases.hpoa}
adapters:
  synonyms: {objective: synonyms, batch_size: 16, steps: 12}
  relations: {objective: relations, batch_size: 16, steps: 12}
consolidate: {batch_size: 16, steps: 12}
"""


@pytest.mark.slow
@pytest.mark.cluster
def test_a_job_trains_two_adapters_at_once_consolidates_them_and_reports(by_hand):
    run, ledger = by_hand, by_hand.ledger
    run.cluster.add_node(cpus=2)
    (run.files / "recipe.yaml").write_bytes(RECIPE.encode())
    gates = [ledger.hold(name, 6) for name in ("synonyms", "relations")]
    run.submit(upload=True)
    run.until(lambda: all(gate.pids() for gate in gates))  # Neither can end before this.
    for gate in gates:
        gate.open()
    log = run.ends(0)

    names = ["synonyms", "relations", "consolidate"]
    [synonyms], [relations], [consolidation] = map(ledger.attempts, names)
    assert all(list(ledger.kept(name)) == list(range(12)) for name in names)
    assert max(synonyms.began, relations.began) < min(synonyms.ended, relations.ended)
    assert max(synonyms.ended, relations.ended) < consolidation.began

    status = run.status()
    assert status.outcome == "finished"
    assert [(stage.state, stage.restarts) for stage in status.stages.values()] == [("done", 0)] * 3
    assert json.loads((run.out / "run.json").read_bytes())["method"] == "contrastive"
    report = (run.out / "report.html").read_bytes().decode()
    assert all(name in report for name in names)
    assert keblm_ray.load(f"{run.out}/model").embed(["kidney"]).shape == (1, 32)
    assert "Traceback" not in log
    until(lambda: not run.cluster.training(), 60)
