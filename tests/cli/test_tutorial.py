"""The tutorial's own commands, in a shell. The backbone is ours, so that none is downloaded."""

import csv
import re
import shutil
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
    assert recipe == (DOCS / "tutorial/recipe.yaml").read_text()
    files = shutil.copytree(DOCS / "tutorial", tmp_path / "docs/tutorial")
    text = "\n".join(file.read_text() for file in files.iterdir()).lower()
    words = sorted(set(re.findall(r"[a-z]{2,}", text)) - set(VOCABULARY))
    save_backbone(files / "backbone", vocabulary=VOCABULARY + words)
    (files / "recipe.yaml").write_text(re.sub(r"backbone: .*", "backbone: backbone", recipe))
    (tmp_path / ".venv").symlink_to(sys.prefix)
    if not on_ray:
        request.getfixturevalue("one_worker")
        train_here(files)

    done = subprocess.run(
        ["bash", "-ec", "".join(blocks("sh"))], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert ("Nothing to train" in done.stderr) != on_ray
    folder = tmp_path / "runs/tutorial"
    assert "corpus.txt" in (folder / "runs/recipe/report.html").read_text()
    linked, expected, names = (
        list(csv.reader(text.splitlines()))
        for text in ((folder / "linked.csv").read_text(), shown, (files / "names.csv").read_text())
    )
    assert linked[0] == expected[0]
    for row, printed in zip(linked[1:], expected[1:], strict=True):
        assert row[:3] == printed[:3]
        assert row[3:5] in names if row[1] else row == printed
        if printed[-1] == "1.0000":
            assert row == printed
