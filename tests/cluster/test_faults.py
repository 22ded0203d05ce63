"""Jobs that are submitted to real clusters, and what can happen to them there."""

import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keblm_ray
from keblm_ray.runs.status import Status
from keblm_ray.store import Location
from tests.cluster.machines import free_port, until
from tests.cluster.runs import STEPS, stages

pytestmark = pytest.mark.slow


def held_at(run, gate, workers):
    return run.until(lambda: len(gate.pids()) == workers and gate.pids())


@pytest.mark.cluster
def test_a_job_scales_from_zero_outlives_a_worker_and_scales_back(autoscaled, record_property):
    run, ledger, cluster = autoscaled, autoscaled.ledger, autoscaled.cluster
    assert cluster.gpus() == 0
    assert requests.get(f"http://127.0.0.1:{cluster.dashboard}/api/jobs/").status_code == 401
    hit, spared = ledger.hold("descriptions", 15), ledger.hold("synonyms", 15)
    run.submit(*stages(descriptions=2, synonyms=1))
    victim, _ = held_at(run, hit, 2)
    held_at(run, spared, 1)
    assert cluster.gpus() == 4

    run.until(lambda: run.status().stages["descriptions"].step == 14)
    shown = run.project.keblm("status", str(run.out)).stdout
    assert "is alive" in shown
    assert re.search(
        r"descriptions +training +2 × 1 GPU +14/40 +\S+ +[\d,]+ +0:\d\d:\d\d +0", shown
    )

    psutil.Process(victim).kill()
    killed = time.time()
    hit.open()
    run.until(lambda: run.status().stages["descriptions"].restarts)
    spared.open()
    log = run.ends(0)

    assert ledger.history("descriptions") == [(0, 2), (10, 2)]
    record_property("restart_seconds", ledger.attempts("descriptions")[1].began - killed)
    assert ledger.history("synonyms") == [(0, 1)]
    assert all(len(attempt.nodes) == 1 for attempt in ledger.attempts("descriptions"))
    run.assert_as_without_faults("descriptions")
    run.assert_as_without_faults("synonyms")
    assert {"manifest.json", "backbone/model.safetensors"} < set((run.out / "model").files())

    ours = log[log.index("Reading") : log.index("The model is in")]
    assert not re.search(r"[\x1b\r]|Traceback", ours)
    assert "waits for 2 × 1 GPU: there is room for 0, and the autoscaler is asked" in ours
    assert "descriptions restarts from step 10, after a worker or its node died." in ours
    assert run.status().outcome == "finished"
    with (run.out / "stages/descriptions").downloaded() as folder:
        curves = EventAccumulator(str(next(folder.iterdir()))).Reload()
    assert [point.step for point in curves.Scalars("train/loss")] == list(range(2, STEPS + 1, 2))
    until(lambda: cluster.gpus() == 0)
    assert not cluster.training()


@pytest.mark.cluster
def test_a_lost_node_is_replaced_and_consolidation_takes_all_gpus(autoscaled, record_property):
    run, ledger = autoscaled, autoscaled.ledger
    gate, later = ledger.hold("descriptions", 25), ledger.hold("descriptions", 35)
    run.submit(*stages(descriptions=2, consolidate="null"))
    run.cluster.remove_node_of(held_at(run, gate, 2)[0])
    removed = time.time()
    gate.open()
    # Unlike a cloud, this provider lists a killed node until it is idle and no request needs it.
    autoscaler_log = run.cluster.folder / "session_latest/logs/monitor.log"
    run.until(lambda: "Removing 1 nodes of type gpu" in autoscaler_log.read_text())
    with ledger.making("consolidate", "slow"):  # If the second node is late, it starts on one.
        later.open()
        run.until(lambda: any(each.workers == 4 for each in ledger.attempts("consolidate")))
    run.ends(0)

    assert ledger.history("descriptions") == [(0, 2), (20, 2)]
    first, second = ledger.attempts("descriptions")
    record_property("restart_seconds", second.began - removed)
    assert first.nodes.isdisjoint(second.nodes)
    assert list(ledger.kept("consolidate")) == list(range(STEPS))
    run.assert_as_without_faults("descriptions")


@pytest.mark.cluster
def test_a_stage_goes_on_with_what_is_left_and_grows_again(by_hand):
    run, ledger, cluster = by_hand, by_hand.ledger, by_hand.cluster
    for resources in ({"cpus": 2}, {"gpus": 1}, {"gpus": 1}):
        cluster.add_node(**resources)
    gate, later = ledger.hold("descriptions", 15), ledger.hold("descriptions", 21)
    run.submit(*stages(descriptions=[1, 2]))
    cluster.remove_node_of(held_at(run, gate, 2)[0])
    gate.open()

    held_at(run, later, 1)
    cluster.add_node(gpus=1)
    run.until(lambda: any(name.endswith("/pause") for name in (run.out / "stages").files()))
    with ledger.making("descriptions", "slow"):
        later.open()
        run.until(lambda: len(ledger.attempts("descriptions")) == 3)
    log = run.ends(0)

    first, shrunk, (step, workers) = ledger.history("descriptions")
    assert (first, shrunk, workers) == ((0, 2), (10, 1), 2)
    assert ledger.attempts("descriptions")[1].lines[-1]["step"] == step - 1  # None was taken back.
    assert "descriptions stops at a checkpoint, to go on with 2 workers." in log
    assert run.status().stages["descriptions"].restarts == 1
    run.assert_as_without_faults("descriptions")


@pytest.mark.cluster
def test_a_driver_is_killed_stopped_and_killed_while_it_stores(by_hand, store):
    run, ledger, cluster = by_hand, by_hand.ledger, by_hand.cluster
    cluster.add_node(cpus=2, gpus=2)
    gate = ledger.hold("descriptions", 15)
    run.submit(*stages(descriptions=2), upload=True)
    held_at(run, gate, 2)
    second = run.project.keblm("run", "recipe.yaml", "--out", str(run.out), status=2)
    assert f"already has a driver: {run.status().driver}" in second.stderr

    with store.set_to("stall", "checkpoint.safetensors") as stalled:  # That of step 20.
        gate.open()
        run.until(stalled)
        run.driver().kill()
        run.ends(1)
        until(lambda: not cluster.training())
    assert run.status().stages["descriptions"].step >= 14
    until(lambda: not run.status().is_alive, 60)
    assert "is gone" in run.project.keblm("status", str(run.out)).stdout

    gate = ledger.hold("descriptions", 35)
    run.submit(*stages(descriptions=1))
    held_at(run, gate, 1)
    with ThreadPoolExecutor(1) as pool:
        stopping = pool.submit(run.stop)
        until(lambda: any(name.endswith("/pause") for name in run.out.files()))
        time.sleep(3)  # For the workers to have seen it.
        gate.open()
        stopping.result()
    assert run.status().outcome == "stopped"
    assert not (run.out / "drivers").files()
    until(lambda: not cluster.training())

    with store.set_to("stall", "model/fusion/.*safetensors") as stalled:
        run.submit(*stages(descriptions=1))
        run.until(stalled)
        run.driver().kill()
        run.ends(1)
    assert not (run.out / "model/manifest.json").exists()
    run.submit(*stages(descriptions=1))
    assert "Nothing to train" in run.ends(0)

    assert (run.out / "model/manifest.json").exists()
    assert ledger.history("descriptions") == [(0, 2), (10, 1), (36, 1)]
    run.assert_as_without_faults("descriptions")


@pytest.mark.cluster
def test_a_store_that_refuses_and_an_adapter_that_fails_for_good(by_hand, store):
    run, ledger = by_hand, by_hand.ledger
    run.cluster.add_node(cpus=2, gpus=3)
    recipe = [*stages(descriptions=1, relations=1, synonyms=1), "adapters.relations.max_restarts=1"]
    brief, lasting = ledger.hold("descriptions", 15), ledger.hold("synonyms", 25)
    with ledger.making("relations", "fail"):
        run.submit(*recipe, KEBLM_STORE_SECONDS="20")
        held_at(run, brief, 1)
        held_at(run, lasting, 1)
        run.until(lambda: run.status().stages["relations"].state == "failed")
    with store.set_to("refuse", ".") as refused:
        brief.open()
        run.until(lambda: ledger.attempts("descriptions")[0].lines[-1]["step"] >= 19)
        since = time.time()
        run.until(lambda: refused() and time.time() > since + 6)
    with store.set_to("refuse", "/synonyms/"):
        lasting.open()
        log = run.ends(1)

    assert "relations failed: RuntimeError: a fault that stays" in log
    assert re.search(r"synonyms failed: \S+safetensors could not be written in 20 s", log)
    states = {name: (stage.state, stage.restarts) for name, stage in run.status().stages.items()}
    assert list(states.values()) == [("done", 0), ("failed", 1), ("failed", 0), ("waiting", 0)]

    run.submit(*recipe)
    run.ends(0)
    assert ledger.history("descriptions") == ledger.history("relations") == [(0, 1)]
    assert ledger.history("synonyms") == [(0, 1), (20, 1)]
    for name in ("descriptions", "synonyms"):
        run.assert_as_without_faults(name)


@pytest.mark.cluster
def test_a_check_brings_up_each_kind_of_node_and_names_one_that_cannot_read(autoscaled, store):
    run = autoscaled
    run.submit(*stages(descriptions=2), command="check")
    log = run.ends(0)
    assert "Each of 2 nodes reads the sources" in log
    assert re.search(r"descriptions +CPU +2 × 1 GPU", log)
    assert not any(name.startswith("stages/") for name in run.out.files())

    with store.set_to("deny", "/nodes/"):
        run.submit(*stages(descriptions=2), command="check")
        assert re.search(r"On node \w+ \(.+ GPU\), --out cannot be written", run.ends(1))


@pytest.mark.cluster
def test_a_store_with_the_shipped_policy_that_fails_now_and_then_restarts_no_group(project, store):
    terms = Location.of("s3://bucket/sources/terms.obo")
    terms.write_bytes((project.folder / "terms.obo").read_bytes())
    options = f"endpoint_override=127.0.0.1:{store.port}&scheme=http&region=us-east-1"
    out, source = f"s3://bucket/runs/flaky?{options}", f"sources.terms.path={terms}?{options}"
    nowhere = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
    with store.with_the_shipped_policy() as refused, store.set_to("flaky", "20") as failed:
        project.keblm("run", "recipe.yaml", "--out", out, source, *stages(synonyms=1), **nowhere)
        assert (refused(), len(failed()) > 30) == ([], True)
    status = Status.read(Location.of(out) / "status.json")
    assert [(x.state, x.restarts) for x in status.stages.values()] == [("done", 0)] * 2
    assert keblm_ray.load(out).embed(["kidney"]).shape == (1, 32)


@pytest.mark.cluster
def test_what_cannot_work_on_this_cluster_is_refused(autoscaled, tmp_path):
    run = autoscaled
    run.submit(*stages(descriptions=8))
    assert "8 × 1 GPU = 8 GPU, and the cluster can grow to 4 GPU" in run.ends(1)
    assert run.cluster.gpus() == 0

    (disk := tmp_path / "disk").mkdir()
    own_disk = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs none {disk} && exec "$@"', "sh"]
    if subprocess.run([*own_disk, "true"]).returncode:
        pytest.skip("A node with a disk of its own needs a mount namespace.")
    run.cluster.add_node(cpus=1, prefix=own_disk)
    run.submit(*stages(descriptions=1), out=disk / "run")
    assert f"--out: another node of the cluster does not see {disk}" in run.ends(1)
    assert not (disk / "run/parsed").exists()
