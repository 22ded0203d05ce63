import re

import pytest

from keblm_ray.cli.summaries import print_plan
from keblm_ray.cluster.capacity import Capacity
from keblm_ray.cluster.cost import Work
from keblm_ray.cluster.nodes import Node
from keblm_ray.pretrain.supervisor import ScheduledStage


@pytest.mark.parametrize(("batch_size", "gpus"), [(16, 4), (18, 6)])
def test_a_plan_shows_the_work_and_how_to_use_idle_gpus(shared_project, capsys, batch_size, gpus):
    plan = shared_project().prepared(f"adapters.descriptions.batch_size={batch_size}")
    capacity = Capacity([Node(64, 8)], "cuda", 1)
    work = {stage.name: Work(950, 999_600) for stage in plan.stages}
    work["descriptions"] = Work(5_123_000_000, 1.5e18)
    groups = capacity.groups(plan.adapters, work) | capacity.groups([plan.final], work)
    print_plan(
        [ScheduledStage(s, 9, groups[s.name], "waiting", work[s.name]) for s in plan.stages],
        capacity,
    )

    out = capsys.readouterr().out
    assert re.search(rf"descriptions .* 5\.12G .* {gpus} × 1 GPU", out)
    assert re.search(r"consolidate .* 950 .* 8 × 1 GPU", out)
    hints = re.findall(r"(\d) GPU would be idle .* make (\S+) a multiple of (\d)", out)
    assert hints == [("2", "adapters.descriptions.batch_size", "6")] * (gpus == 4)
    # Descriptions has nearly all the work, and would have 8 GPUs for 4. Eighteen has no eighth.
    assert re.findall(r"take turns, and end up to (\d+)%", out) == ["50"] * (gpus == 4)
