import re
import shutil

import pytest

from keblm_ray.pretrain.dry_run import _first_problem
from keblm_ray.store import Location
from tests.project import whole_batches


@pytest.mark.slow
def test_a_check_projects_each_stage_that_is_left_and_keeps_only_the_data(project):
    adapter = "objective: descriptions, batch_size: 16, steps: 900000, held_out: {share: 0.2}"
    recipe = [f"adapters={{d: {{{adapter}}}}}"]
    printed = project.keblm("check", "recipe.yaml", *recipe).stdout
    rows = re.findall(r"^(\w+) +CPU +1 × \S+ CPU +(\S+) GB +(\S+) +(\S+) *$", printed, re.MULTILINE)
    assert [name for name, *_ in rows] == ["d", "consolidate"]
    gigabytes, rate, minutes = (float(each.replace(",", "")) for each in rows[0][1:])
    assert 0.1 < gigabytes < 4

    plan = project.plan(*recipe)
    assert not plan.example_builds()
    tokens = sum(len(each.batch.ids) for each in whole_batches(plan.adapters[0], 0, 90))
    assert minutes == pytest.approx(10_000 * tokens / rate / 60, rel=0.1)
    assert not {"stages", "model", ".check"} & {each.name for each in project.out.iterdir()}


@pytest.mark.parametrize(
    ("gone", "problem"),
    [
        (None, None),
        ("terms.obo", "sources.terms.path cannot be read"),
        ("out", "--out cannot be written"),
        ("backbone", "the backbone cannot be loaded"),
    ],
)
def test_a_node_names_what_it_cannot_do(project, gone, problem):
    backbone, folder = project.plan().final.backbone, Location.of(project.folder)
    if gone == "out":
        (project.folder / "out").write_text("a file")
    elif gone:
        shutil.move(project.folder / gone, project.folder / "elsewhere")
    files = {"sources.terms.path": folder / "terms.obo"}
    found = _first_problem(files, folder / "out", backbone, "node")
    assert (found and found.partition(":")[0]) == problem
