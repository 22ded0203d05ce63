import re
import shutil

import pytest

from keblm_ray.cluster.capacity import Capacity
from keblm_ray.cluster.nodes import Node
from keblm_ray.cluster.visiting import bring_up, kinds_missing
from keblm_ray.errors import StageError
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


@pytest.mark.parametrize(("slots", "expected"), [(4, 35), (3, 45), (2, 65)])
def test_adapters_that_do_not_fit_at_once_take_turns(slots, expected):
    capacity = Capacity([Node(8, slots)], "cuda", 1)
    assert capacity.seconds_in_all([(2, 30), (1, 10), (1, 30), (2, 5)]) == expected


def test_one_node_does_not_stand_for_two_kinds():
    kinds = [Node(16, 0), Node(96, 8)]
    assert kinds_missing(kinds, [Node(0, 0), Node(192, 8)]) == [Node(16, 0)]
    assert kinds_missing(kinds, [Node(192, 8), Node(16, 0)]) == []


def test_a_kind_of_node_that_never_comes_is_named(monkeypatch):
    class OutOfQuota:
        autoscales, asked = True, ()

        def live_nodes(self):
            return [Node(16, 0)]

        def ask_for(self, bundles):
            self.asked += (bundles,)

    monkeypatch.setattr("keblm_ray.cluster.visiting.MINUTES_TO_LAUNCH", 0.01)
    with pytest.raises(StageError, match="has not launched a node with 96 CPU and 8 GPU"):
        bring_up(cluster := OutOfQuota(), [Node(0, 0), Node(16, 0), Node(96, 8), Node(96, 8)])
    assert (cluster.asked[0], cluster.asked[-1]) == ([{"CPU": 16}, {"CPU": 96, "GPU": 8}], [])
