"""The report of a run that really trained, with a restart, as a browser shows it."""

import base64
import html
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from keblm_ray.data.batches import held_out_batches
from keblm_ray.errors import StageError
from keblm_ray.pretrain import pipeline
from keblm_ray.pretrain.pipeline import overview_of
from keblm_ray.report import charts
from keblm_ray.runs.curves import read_curves
from keblm_ray.runs.stage import MIXTURE, Mixture
from keblm_ray.runs.status import StageStatus, track_status
from tests.project import Project, everywhere
from tests.stock import load_stock
from tests.tasks.corpora import read_json, write_tasks
from tests.train.workers import interrupt, train_to_the_end

HOSTILE = "<img src=x onerror=alert(1)>$x$ {{7*7}}"
SETTINGS = [f"sources.terms.path='{HOSTILE}.obo'", f"evaluate=['{HOSTILE}.yaml']"]
for setting in ("steps=12", "log_every=2", "checkpoint_every=4", "score_every=4"):
    SETTINGS += everywhere(setting)
CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), ""
)


def standing(stage, **fields):
    return StageStatus(fingerprint=stage.fingerprint, steps=12, workers="1 × 1 CPU", **fields)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, one_worker):
    project = Project.create(tmp_path_factory.mktemp("report"))
    write_tasks(project.folder)
    shutil.copy(project.folder / "terms.obo", project.folder / f"{HOSTILE}.obo")
    shutil.copy(project.folder / "linking.yaml", project.folder / f"{HOSTILE}.yaml")
    project.opened(*SETTINGS)
    plan = project.prepared(*SETTINGS)
    interrupt(relations := plan.adapters[1], 12, at=7)
    fault = {"restarts": 1, "restart_times": [time.time()], "last_error": HOSTILE}
    for stage in plan.stages:
        train_to_the_end(stage, 12)
    with track_status(plan.run.root) as status:
        status.stages = {"relations": standing(relations, state="done", step=12, **fault)}
    pipeline.run(plan)
    return project


@pytest.fixture
def project(trained, tmp_path):
    return Project(shutil.copytree(trained.folder, tmp_path / "copy"))


def words(project):
    page = (project.out / "report.html").read_text()
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_page_in_a_browser_wide_and_narrow(keblm, project):
    keblm("finetune", "linking.yaml", "--model", "runs/recipe", "--out", HOSTILE, "epochs=0")
    alone = shutil.copy(project.out / "report.html", project.folder / "alone.html")
    events, scores = [], project.summary()["consolidate"]
    with sync_playwright() as playwright:
        closed = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=closed).new_page()
        for event in ("request", "dialog", "console", "pageerror"):
            page.on(event, events.append)
        page.goto(alone.as_uri())
        assert [each.url for each in events] == [alone.as_uri()]

        sections = page.eval_on_selector_all("section", "all => all.map(each => each.id)")
        assert sections == [
            *(
                "tasks",
                "gains",
                "timeline",
                "curves",
                "throughput",
                "sources",
                "fusion",
                "downstream",
            )
        ]
        top1 = "{:.1%}\t{:.1%}".format(*(scores[k]["synonym_top1"] for k in ("before", "after")))
        assert top1 in page.inner_text("#gains")
        assert "Matching by spelling alone" in page.inner_text("#tasks")
        for section in ("tasks", "timeline", "sources", "downstream"):
            assert HOSTILE in page.inner_text(f"#{section}")
        assert "12: the concept's only name" in page.inner_text("#sources")

        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("#tasks .finding").first.bounding_box()["y"] < 400
            shrunk = "all => all.map(each => each.width / each.naturalWidth)"
            sizes = page.locator("img:visible").evaluate_all(shrunk)
            assert len(sizes) == 1 + 4 + 7 + 4 + 4 + 4
            assert all(size and 0.75 < size < 1.3 for size in sizes)


def test_the_curves_are_those_that_tensorboard_shows(trained):
    stage = trained.plan(*SETTINGS).adapters[1]
    curves, board = read_curves(stage.folder), EventAccumulator(stage.folder.path).Reload()
    tags = board.Tags()["scalars"]
    assert curves.by_tag == {tag: {p.step: p.value for p in board.Scalars(tag)} for tag in tags}
    assert sorted(curves.by_tag["held_out/relation_mrr"]) == [0, 4, 8, 12]
    first, second = curves.attempts
    assert first.started < first.ended < second.started < second.ended <= stage.result().finished


def test_the_timeline_has_a_bar_for_each_attempt_and_a_cross_for_the_restart(trained):
    uri = re.search(r'class="wide".*base64,([^"]+)', (trained.out / "report.html").read_text())[1]
    svg = base64.b64decode(uri).decode()
    assert [svg.count(f"fill: {colour}") for colour in charts.COLOURS[:4]] == [1, 2, 1, 1]
    assert svg.count(f"fill: {charts.RED}") == 1


def test_a_long_pause_is_left_out_of_the_timeline():
    clock = charts._Clock([(1000, 1400), (1100, 1200), (90_000, 90_200), (90_260, 90_500)])
    assert [clock(time) for time in (1000, 1360, 90_000, 90_500)] == pytest.approx(
        [0, 6, 20 / 3, 15]
    )
    assert clock.unit.startswith("minutes, without the pauses")


def test_the_fusions_weights_are_the_librarys_on_held_out_texts(trained):
    stage, model = trained.plan(*SETTINGS).final, load_stock(trained.out)["model"]
    [batch] = held_out_batches(stage)["descriptions"]
    weights = []
    for ids in torch.tensor(batch.ids).split([*batch.lengths]):
        output = model(ids[None], output_adapter_fusion_attentions=True)
        [by_layer] = output.adapter_fusion_attentions.values()
        weights.append([each["output_adapter"][0] for each in by_layer.values()])
    stored = Mixture.read(stage.folder / MIXTURE).weights["descriptions"]
    np.testing.assert_allclose(stored, np.concatenate(weights, 1).mean(1), atol=1e-5)


def test_a_report_during_a_run_needs_only_its_folder(keblm, project):
    plan = project.prepared(*SETTINGS, "consolidate.lr=1e-4")
    interrupt(plan.final, 12, at=5)
    overview_of(plan).write(plan.run.overview)
    for source in (*Path().glob("*.obo"), Path("diseases.hpoa")):
        source.unlink()
    shutil.rmtree("backbone")
    with track_status(plan.run.root) as status:
        status.stages = {
            "consolidate": standing(plan.final, state="training", step=4, seconds_left=61)
        }
        status.write(plan.run.root / "status.json")
        assert keblm("report", f"file://{project.out}").out == f"{project.out}/report.html\n"
    for part in ("is alive", "no model yet", "synonym_top1 of synonyms", "0:01:01 left", "4 of 12"):
        assert part in words(project)
    assert "is not a run's folder" in keblm("report", ".", status=2).err
    assert "end in .html" in keblm("report", "runs/recipe", "--out", "recipe.yaml", status=2).err


def test_a_run_that_fails_before_any_step_has_a_report(project, monkeypatch):
    def refuse():
        raise StageError("There is no room.")

    monkeypatch.setattr(pipeline, "connected", refuse)
    shutil.rmtree(project.out)
    plan = project.opened()
    with pytest.raises(StageError):
        pipeline.run(plan)
    assert re.search(r"The run failed .* There is no room\. .* no model yet", words(project))


def test_downstream_results_show_while_the_run_has_that_model(keblm, project):
    task = ["linking.yaml", "epochs=0", "workers=1"]
    keblm("ablate", *task, "--run", "runs/recipe/model", "--out", "ablation")
    for name, row in read_json(Path("ablation/ablation.json"))["rows"].items():
        assert f" {name} {100 * row['scores']['dev']['top1']['mean']:.1f} " in words(project)
    pipeline.run(project.finished(*SETTINGS, "consolidate.lr=1e-4"))
    assert "untrained-adapters" not in words(project)


def test_the_command_writes_the_same_page_without_torch(project):
    written_by_the_run = words(project)
    (project.out / "report.html").unlink()
    imports = project.keblm("report", str(project.out), PYTHONPROFILEIMPORTTIME="1").stderr
    assert words(project) == written_by_the_run
    assert " matplotlib\n" in imports
    assert " torch\n" not in imports
