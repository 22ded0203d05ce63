"""The trackers' real libraries, with stores and servers on this machine."""

import json
import os
import socket
import sys
import time
from pathlib import Path
from typing import Literal

import psutil
import pytest

from keblm_ray.config.settings import Settings
from keblm_ray.pretrain import pipeline
from keblm_ray.runs.curves import CurveWriter, read_curves
from keblm_ray.store import Location
from keblm_ray.trackers.processes import tracking
from keblm_ray.trackers.record import TrackerRecord, plain_settings
from tests.tasks.corpora import write_tasks
from tests.trackers.recorded import as_dict, mlflow_runs, wandb_curves, wandb_records
from tests.trackers.wandb_server import serving
from tests.train.workers import interrupt, train_to_the_end

PRIVATE = "jane-doe-4711"


@pytest.fixture(scope="module")
def mlflow_uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path, mlflow_uri):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    variables = {"MLFLOW_TRACKING_URI": mlflow_uri, "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in (variables | {"KEBLM_TRACKER_SECONDS": "200"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def track(names, folder, steps):
    """Stands in for a command whose stage makes these steps. Returns its wait at the end."""
    root = Location.of(folder)
    record = TrackerRecord(name=folder, model="m", settings={"lr": 0.1}, curves={"a": "stages/a"})
    with tracking(names, root, lambda: record):
        curves = CurveWriter(root / "stages/a", steps.start)
        for step in steps:
            curves.add(step, "train", {"loss": step})
        curves.store()
        ended = time.monotonic()
    return time.monotonic() - ended


@pytest.mark.usefixtures("one_worker", "without_ray")
def test_a_resumed_run_has_one_whole_record_and_no_text(keblm, project, monkeypatch, mlflow_uri):
    Path("config-defaults.yaml").write_text(f"patient: {{value: {PRIVATE}}}")
    rows = [f"{n},{name} {n},{PRIVATE}" for n in range(60) for name in ("big kidney", "renal")]
    Path(f"{PRIVATE}.csv").write_text("\n".join([f"concept_id,name,{PRIVATE}", *rows]))
    Path("dev.csv").write_text("mention,concept_id\nbig kidney,XP:000000\n")
    Path("my task (2).yaml").write_text("{task: linking, dev: dev.csv, dictionary: terms.obo}")
    source = f"format: table, path: {PRIVATE}.csv, where: {{{PRIVATE}: {PRIVATE}}}"
    command = (
        *("run", "recipe.yaml", "trackers=[mlflow, wandb]", "evaluate=my task (2).yaml"),
        f"sources.ours={{{source}, licence: {PRIVATE}}}",
        "adapters={names: {objective: synonyms, batch_size: 4, log_every: 1, checkpoint_every: 3}}",
    )

    def stop_past_the_checkpoint(plan, *_):
        interrupt(plan.stages[0], 8, at=5)
        raise KeyboardInterrupt

    monkeypatch.setattr("keblm_ray.trackers.processes.SHARE_IF_HURRIED", 1)
    monkeypatch.setattr(pipeline, "_train", stop_past_the_checkpoint)
    keblm(*command, status=130)
    [(stopped, curves)] = mlflow_runs(mlflow_uri, "recipe")
    assert (stopped.info.status, len(curves["names/train/loss"])) == ("KILLED", 5)

    monkeypatch.setattr(
        pipeline, "_train", lambda plan, *_: [train_to_the_end(stage, 8) for stage in plan.stages]
    )
    assert "may lack" not in keblm(*command, "adapters.names.zero=0").err
    expected = {
        f"{folder.parent.name}/{tag}": [(step, curve[step]) for step in sorted(curve) if step]
        for folder in project.out.glob("stages/*/*")
        for tag, curve in read_curves(Location.of(folder)).by_tag.items()
    }
    assert [step for step, _ in expected["names/train/loss"]] == list(range(1, 9))
    comparison = json.loads(Path("runs/recipe/task-scores/comparison.json").read_text())
    scores = {
        "model/synonym_top1": project.summary()["consolidate"]["after"]["synonym_top1"],
        "backbone/document_loss": project.summary()["consolidate"]["before"]["document_loss"],
        "model/my_task__2_/top1": comparison["scores"][-1]["model"],
    }

    [(run, curves)] = mlflow_runs(mlflow_uri, "recipe")
    [log] = Path("wandb").glob("offline-run-*/*.wandb")
    records = list(wandb_records(log))
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    for found in (curves, wandb_curves(rows)):
        for name, points in expected.items():
            assert [step for step, _ in found[name]] == [step for step, _ in points], name
            if "data_wait" not in name and "per_second" not in name:  # Those were measured twice.
                assert dict(found[name]) == pytest.approx(dict(points)), name

    summary = as_dict(item for record in records for item in record.summary.update)
    config = as_dict(item for record in records for item in record.run.config.update)
    assert scores.items() <= run.data.metrics.items()
    assert scores.items() <= summary.items()
    assert (run.info.status, run.data.params["adapters.names.batch_size"]) == ("FINISHED", "4")
    assert (config["adapters.names.batch_size"], config["method"]) == (4, "keblm")

    assert set(run.data.tags) == {"keblm_ray.id", "mlflow.runName"}
    kinds = {record.WhichOneof("record_type") for record in records}
    assert not kinds & {"output", "output_raw", "stats", "files", "artifact"}
    sent = log.read_bytes() + str(run.data.to_dictionary()).encode()
    for text in (PRIVATE, "kidney", str(project.folder), sys.executable, socket.gethostname()):
        assert text.encode() not in sent, text


def test_trackers_that_hang_cost_little_and_later_get_everything(monkeypatch, caplog, mlflow_uri):
    before = set(psutil.Process().children(recursive=True))
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        patch.setenv("MLFLOW_TRACKING_URI", address)
        patch.setenv("KEBLM_TRACKER_SECONDS", "2")
        assert track(["mlflow"], "hanging", range(1, 4)) < 4
    assert "mlflow may lack some results. The same command sends them. It took" in caplog.text
    assert set(psutil.Process().children(recursive=True)) <= before

    with monkeypatch.context() as patch:  # The port is now closed.
        patch.setenv("MLFLOW_TRACKING_URI", address.replace("//", f"//user:{PRIVATE}@"))
        track(["mlflow"], "hanging", range(4, 6))
    assert "API request to http://127.0.0.1" in caplog.text
    assert PRIVATE not in caplog.text

    track(["mlflow"], "hanging", range(6, 6))
    [(_, curves)] = mlflow_runs(mlflow_uri, "hanging")
    assert curves == {"a/train/loss": [(step, step) for step in range(1, 6)]}


def test_wandb_goes_on_from_the_rows_that_its_server_has(monkeypatch):
    with serving() as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_MODE", "online")
        track(["wandb"], "online", range(1, 6))
        assert len(server.rows) == 5
        del server.rows[3:]  # The last two were lost on the way.
        track(["wandb"], "online", range(4, 8))
    assert wandb_curves(map(json.loads, server.rows)) == {
        "a/train/loss": [(step, step) for step in range(1, 8)]
    }
    for text in (str(Path.cwd()), sys.executable, socket.gethostname()):
        assert text.encode() not in b"".join(server.received), text


def test_a_fine_tuning_is_tracked_without_training_again(keblm, project, mlflow_uri):
    write_tasks(project.folder)
    command = "finetune", "pairs.yaml", "--model", "backbone", "--out", "tuned", "epochs=2"
    keblm(*command, "lr=[1e-3, 1e-2]", "workers=1")
    assert not Path("tuned/trackers").exists()  # The variables alone switch nothing on.
    assert "dev accuracy" not in keblm(*command, "lr=[1e-3, 1e-2]", "trackers=mlflow").err
    results = json.loads(Path("tuned/results.json").read_text())
    [(run, curves)] = mlflow_runs(mlflow_uri, "tuned")
    assert curves["point-2-seed-0/dev/accuracy"] == [*enumerate(results["grid"][1]["epochs"][0], 1)]
    assert run.data.metrics["dev/accuracy"] == results["scores"]["dev"]["accuracy"]["mean"]
    assert run.data.params["point-2.lr"] == "0.01"
    assert "backbone" not in str(run.data.params)


@pytest.mark.parametrize("command", ["run", "plan", "check"])
def test_a_missing_package_is_refused_before_anything_starts(keblm, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "wandb", None)
    refusal = keblm(command, "recipe.yaml", "trackers=wandb", status=2).err
    assert "trackers: wandb comes with the `wandb` extra" in refusal
    assert "'mlflow' or 'wandb'" in keblm(command, "recipe.yaml", "trackers=[comet]", status=2).err
    assert not Path("runs").exists()


def test_trackers_change_no_fingerprint(project):
    assert project.plan("trackers=[wandb, wandb]").recipe.trackers == ["wandb"]
    assert project.plan("trackers=mlflow").final.fingerprint == project.plan().final.fingerprint


def test_a_plugins_texts_are_left_out_too():
    class Inner(Settings):
        depth: int = 0
        codes: list[int] = [4711]  # noqa: RUF012

    class Plugin(Settings):
        side: Literal["left", "right"] | None = "left"
        ward: Literal["all"] | str = PRIVATE
        strict: bool = False
        inner: Inner = Inner()

    assert plain_settings(Plugin()) == {"side": "left", "strict": False, "inner.depth": 0}
