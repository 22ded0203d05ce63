"""The tutorial's own commands, in a shell. The backbone is ours, so that none is downloaded."""

import csv
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backbones import VOCABULARY, save_backbone
from tests.project import Project
from tests.train.workers import train_to_the_end

DOCS = Path(__file__).parents[2] / "docs"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / "tutorial.md").read_text(), re.DOTALL)


def shell(script, folder):
    activated = f"source {sys.prefix}/bin/activate\n{script}"
    return subprocess.run(["bash", "-ec", activated], cwd=folder, capture_output=True, text=True)


def train_here(folder):
    """The same stages without Ray, most of whose minutes go into starting processes."""
    project = Project(folder)
    project.opened()
    for stage in (plan := project.prepared()).stages:
        train_to_the_end(stage, plan.steps(stage))


@pytest.mark.parametrize(
    "on_ray", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.cluster])]
)
def test_the_tutorial_ends_in_a_linked_spreadsheet(tmp_path, request, on_ray):
    [recipe], [shown] = blocks("yaml"), blocks("csv")
    start, *commands = blocks("sh")
    assert shell(start, tmp_path).returncode == 0
    files = tmp_path / "tutorial"
    assert recipe == (files / "recipe.yaml").read_text()
    assert (files / "notebook.ipynb").exists()
    text = "\n".join(file.read_text() for file in files.glob("*.[ct][sx][vt]")).lower()
    words = sorted(set(re.findall(r"[a-z]{2,}", text)) - set(VOCABULARY))
    save_backbone(files / "backbone", vocabulary=VOCABULARY + words)
    (files / "recipe.yaml").write_text(re.sub(r"backbone: .*", "backbone: backbone", recipe))
    assert "is not empty" in shell(start, tmp_path).stderr
    if not on_ray:
        request.getfixturevalue("one_worker")
        train_here(files)

    done = shell("".join(commands), files)
    assert done.returncode == 0, done.stderr
    assert ("Nothing to train" in done.stderr) != on_ray
    assert "corpus.txt" in (files / "runs/recipe/report.html").read_text()
    linked, expected, names = (
        list(csv.reader(text.splitlines()))
        for text in ((files / "linked.csv").read_text(), shown, (files / "names.csv").read_text())
    )
    assert linked[0] == expected[0]
    for row, printed in zip(linked[1:], expected[1:], strict=True):
        assert row[:3] == printed[:3]
        assert row[3:5] in names if row[1] else row == printed
        if printed[-1] == "1.0000":
            assert row == printed
