"""The commands as a user runs them, on a private Ray with real DeepSpeed workers."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest
import torch
import yaml

from keblm_ray.data.batches import held_out_batches
from keblm_ray.model.loader import SavedModel
from keblm_ray.runs.stage import Progress
from keblm_ray.store.record import FORMAT
from keblm_ray.train.checkpoint import checkpoint_progress
from tests.cluster.leaks import Watch
from tests.cluster.machines import until
from tests.project import CPU, Project, whole_batches

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
ADAPTERS = ["descriptions", "relations", "synonyms"]
# Long enough for the groups to meet, however unevenly they start.
FIRST_RUN = [*(f"adapters.{name}.steps=600" for name in ADAPTERS), "adapters.synonyms.workers=2"]
# A random backbone's faint signal drowns in dropout.
FIRST_RUN += ["adapters.relations.dropout=0", "adapters.synonyms.dropout=0"]


@contextmanager
def watching(project, *arguments):
    """Starts a command, and gives it with a watch on its processes and its temporary folder."""
    with (
        TemporaryDirectory() as temporary,
        (project.folder / "out.txt").open("w") as out,
        (project.folder / "err.txt").open("w") as err,
        subprocess.Popen(
            [sys.executable, "-m", "keblm_ray", *arguments],
            cwd=project.folder,
            env=os.environ | {"TMPDIR": temporary},
            stdout=out,
            stderr=err,
            # A shell makes a background job, such as these tests may be, ignore SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as run,
    ):
        watch = Watch(run.pid, Path(temporary))
        try:
            yield run, watch
            run.wait(100)
        finally:
            run.kill()
        watch.assert_nothing_is_left()


@pytest.fixture(scope="module")
def watched_run(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("first run"), safetensors=False)
    with watching(project, "run", "recipe.yaml", *FIRST_RUN) as (run, watch):
        until(lambda: run.poll() is not None, 600, unless=lambda: (watch.look(), time.sleep(1)))
    out, err = ((project.folder / name).read_text() for name in ("out.txt", "err.txt"))
    assert run.returncode == 0, err
    return project, subprocess.CompletedProcess(run.args, 0, out, err), watch


@pytest.fixture(scope="module")
def first_run(watched_run):
    return watched_run[:2]


@pytest.fixture
def finished(first_run, tmp_path):
    """A copy of the finished project, in another place."""
    return Project(shutil.copytree(first_run[0].folder, tmp_path / "copy"))


def test_adapters_train_at_once_and_then_consolidate(first_run):
    *adapters, fused = first_run[0].summary().values()
    assert max(each["started"] for each in adapters) < min(each["finished"] for each in adapters)
    assert max(each["finished"] for each in adapters) < fused["started"]


def test_a_private_run_listens_only_on_loopback_and_keeps_its_files_to_its_user(watched_run):
    *_, watch = watched_run
    watch.assert_private()
    titles = " ".join(title for title, *_ in watch.listeners)
    assert all(name in titles for name in ("gcs_server", "raylet", "RayTrainWorker"))


def test_every_stage_improves_its_metric(first_run):
    stages = first_run[0].summary()
    metrics = ["description_loss", "relation_mrr", "synonym_top1", "document_loss"]
    assert list(stages) == [*ADAPTERS, "consolidate"]
    assert list(stages["consolidate"]["after"]) == metrics
    for stage, metric in zip(stages.values(), metrics, strict=True):
        gain = stage["after"][metric] - stage["before"][metric]
        assert gain < -0.1 if metric.endswith("loss") else gain > 0.1, metric
        assert stages["consolidate"]["before"][metric] == stage["before"][metric]


def test_the_summary_counts_all_workers(first_run):
    project, _ = first_run
    synonyms = project.summary()["synonyms"]
    assert list(synonyms) == [
        "started",
        "finished",
        "steps",
        "examples",
        "tokens",
        "tokens_per_second",
        "data_wait",
        "before",
        "after",
    ]
    assert (synonyms["steps"], synonyms["examples"]) == (600, 600 * 16)
    batches = whole_batches(project.stage("synonyms", *FIRST_RUN), 0, 600)
    assert synonyms["tokens"] == sum(len(part.batch.ids) for part in batches)


def test_the_terminal_has_our_lines_and_the_log_has_rays(first_run):
    project, done = first_run
    top1 = [project.summary()["consolidate"][when]["synonym_top1"] for when in ("before", "after")]
    assert re.search(r"synonym_top1 +{:.1%} +\S+ +{:.1%}".format(*top1), done.stdout)
    for line in done.stderr.splitlines():
        assert line.split()[0] in ("Reading", "Building", "Left", "All", "consolidate", *ADAPTERS)
    log = (project.out / "run.log").read_text()
    assert "Started a local Ray instance" in log
    assert "Left out 12 rows" in done.stderr
    assert "synonyms drops 12 rows: the concept's only name" in log
    assert "kidney" not in log


def test_stock_adapters_reload_the_model_in_a_fresh_process(finished):
    stage = finished.stage("consolidate", *FIRST_RUN)
    batches = held_out_batches(stage)["consolidate"]
    [batch] = batches
    ours = SavedModel.from_pretrained(str(finished.out)).load(torch.nn.Identity(), CPU)(batch)
    torch.save(torch.tensor(batch.ids).split([*batch.lengths]), finished.out / "in.pt")
    shutil.rmtree(finished.folder / "backbone")  # The model folder must be enough.

    script, page = ROOT / "tests/stock_reload.py", ROOT / "docs/using.md"
    subprocess.run([sys.executable, script, page, "in.pt", "out.pt"], cwd=finished.out, check=True)
    stock = torch.load(finished.out / "out.pt", weights_only=True)
    torch.testing.assert_close(stock["hidden"][batch.rows], ours)
    assert stock["ids"] == stage.backbone.tokenizer(["Enlarged renal"], 9).ids.tolist()
    # The worker computed this score from the weights that it held in memory.
    loss = torch.nn.functional.cross_entropy(
        stock["logits"][batch.rows], torch.tensor(batch.labels).long()
    )
    assert loss.item() == pytest.approx(stage.result().after["document_loss"], rel=1e-5)

    model = finished.out / "model"
    assert not [file for file in model.rglob("*") if file.suffix in (".bin", ".pt", ".partial")]
    assert (
        re.search(r"```python\n(.*?)```", (model / "README.md").read_text(), re.DOTALL)[1]
        in page.read_text()
    )


def test_a_finished_run_trains_nothing_and_needs_no_ray(first_run):
    project, first = first_run
    summary, resolved = project.summary(), (project.out / "recipe.yaml").read_text()
    assert yaml.safe_load(resolved)["adapters"]["relations"]["margin"] == 1
    (project.out / "model" / "manifest.json").unlink()  # As if it had been killed while copying.

    again = project.keblm("run", "runs/recipe/recipe.yaml", RAY_ADDRESS="not an address")
    assert "Nothing to train" in again.stderr
    assert again.stdout == first.stdout
    assert (project.summary(), (project.out / "recipe.yaml").read_text()) == (summary, resolved)
    assert json.loads((project.out / "model/manifest.json").read_text())["format"] == FORMAT


@pytest.mark.cluster
def test_changed_and_added_adapters_queue_and_one_may_fail(finished):
    """There is room for one worker. The added adapter diverges, and is then put right."""
    before = finished.summary()
    room_for_one = f"cpus_per_worker={max(1, psutil.cpu_count() - 1)}"
    added = "adapters.more={objective: synonyms, batch_size: 16, steps: 30}"
    changes = [*FIRST_RUN, room_for_one, added, "adapters.relations.steps=30"]

    failed = finished.keblm("run", "recipe.yaml", *changes, "adapters.more.lr=1e30", status=1)
    assert re.search(
        r"more failed: the loss or its gradient is not finite at step \d", failed.stderr
    )
    assert re.search(r"queued +waits for 1 ×", failed.stderr)
    kept = finished.summary()
    assert list(kept) == ADAPTERS
    assert kept["relations"]["steps"] == 30

    plan = finished.keblm("plan", "recipe.yaml", *changes).stdout
    assert re.search(r"more +train .* 30 ", plan)
    assert len(re.findall(" reuse ", plan)) == 3
    assert re.findall(r"^(\w+) .* CPU +\S+ GB +\S+ *$", plan, re.MULTILINE) == [
        "more",
        "consolidate",
    ]
    assert "On this machine, that is about" in plan

    finished.keblm("run", "recipe.yaml", *changes)
    after = finished.summary()
    assert {name: after[name] for name in ADAPTERS} == kept
    assert [name for name in before if before[name] != after[name]] == ["relations", "consolidate"]
    assert {"synonym_top1/more", "synonym_top1/synonyms"} < set(after["consolidate"]["after"])
    assert len(list((finished.out / "model" / "adapters").iterdir())) == 4


def interrupt(project, arguments, number, when):
    """Signals every process, as Slurm does. Its script then passes SIGTERM on a second time."""
    with watching(project, *arguments) as (run, watch):
        until(lambda: run.poll() is not None or when())
        watch.signal_all(number)
        if number == signal.SIGTERM:
            time.sleep(0.2)
            run.send_signal(number)
    assert run.returncode == 128 + number
    assert json.loads((project.out / "status.json").read_text())["outcome"] == "stopped"
    assert not list((project.out / "drivers").iterdir())


@pytest.mark.cluster
def test_ctrl_c_and_sigterm_leave_nothing_running_and_the_command_resumes(finished):
    arguments = ["run", "recipe.yaml", *FIRST_RUN, "consolidate.steps=2100"]
    stage = finished.stage("consolidate", *arguments[2:])
    saved = partial(checkpoint_progress, stage.checkpoint_file)

    def reached():
        return (Progress.find(stage.progress_file) or Progress(started=0)).step

    interrupt(finished, arguments, signal.SIGINT, when=lambda: reached() > 20)
    first = saved()
    assert first.step > 20
    interrupt(finished, arguments, signal.SIGTERM, when=lambda: reached() > first.step)
    assert saved().step >= reached() > first.step
    finished.keblm(*arguments)
    fused = finished.summary()["consolidate"]
    assert fused["started"] == first.started
    assert fused["tokens"] == sum(len(part.batch.ids) for part in whole_batches(stage, 0, 2100))


@pytest.mark.cluster
def test_prepare_then_a_request_that_can_never_fit(project):
    prepared = project.keblm("prepare", "recipe.yaml", "--out", f"file://{project.out}")
    assert re.search(r"diseases +triples +144", prepared.stdout)
    assert sorted(entry.name for entry in project.out.iterdir()) == [
        "drivers",
        "parsed",
        "run.json",
        "run.log",
        "tables",
    ]

    refused = project.keblm("run", "recipe.yaml", "cpus_per_worker=4096", status=2)
    assert "can never start: it asks for 1 × 4096 CPU" in refused.stderr


def test_plan_projects_minutes_on_gpus_that_are_not_here(finished):
    longer = "adapters.synonyms.steps=900000"
    printed = finished.keblm("plan", "recipe.yaml", *FIRST_RUN, longer, "--hardware", "4xT4").stdout
    rows = re.findall(r"^(\w+) +(\d) × 1 GPU +\S+ GB +(\S+) *$", printed, re.MULTILINE)
    assert [row[:2] for row in rows] == [("synonyms", "2"), ("consolidate", "4")]
    total = re.search(r"On 4 × T4, that is about (\S+) minutes", printed)[1]
    assert float(total) == pytest.approx(sum(float(row[2]) for row in rows), abs=0.11)
    assert "A larger adapters.synonyms.batch_size would end sooner." in printed


def test_a_malformed_file_is_named_with_its_line(project):
    (project.folder / "terms.obo").write_text("[Term]\nid: X:1\nname: a\ndef: unquoted\n")
    assert "terms.obo, line 4: " in project.keblm("prepare", "recipe.yaml", status=2).stderr
