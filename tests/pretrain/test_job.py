import pytest

from keblm_ray.cluster.capacity import Capacity, Group
from keblm_ray.cluster.cost import Work
from keblm_ray.cluster.nodes import Node
from keblm_ray.pretrain.job import StageJob, statuses
from keblm_ray.runs.stage import Progress
from keblm_ray.runs.status import describe_the_end


@pytest.mark.parametrize(
    ("seconds", "waited", "warnings"), [(100, 34, 1), (100, 9, 0), (3, 1, 0), (0, 0, 0)]
)
def test_a_stage_that_waits_long_for_data_says_so_once(project, caplog, seconds, waited, warnings):
    stage = project.plan("adapters.synonyms.data_tasks=3").adapters[2]
    Progress(started=0, seconds=seconds, seconds_waited=waited).write(stage.progress_file)
    job = StageJob(stage, 60, Group(2, {"CPU": 1}, 1), "starting")
    caplog.clear()
    job.refresh()
    job.refresh()
    assert len(caplog.messages) == warnings
    for message in caplog.messages:
        assert "34% of the time. Raise adapters.synonyms.data_tasks from 3" in message


@pytest.mark.parametrize(("gpus", "expected"), [(3, "0:02:20"), (2, "0:02:40")])
def test_the_time_left_counts_the_stages_that_have_not_begun(project, gpus, expected):
    """The first does 1,000 FLOP a second on each GPU. The second needs 20 s, and the last 50."""
    done, running, queued, last = project.plan().stages

    def job(stage, workers, state, flop):
        return StageJob(stage, 100, Group(workers, {"GPU": 1.0}, 1), state, flop and Work(0, flop))

    jobs = [job(done, 1, "reused", None), job(running, 2, "starting", 200_000)]
    jobs += [job(queued, 1, "queued", 20_000), job(last, 2, "waiting", 100_000)]
    capacity = Capacity([Node(8, gpus)], "cuda", 1)
    assert describe_the_end(statuses(jobs, capacity)) == ""
    jobs[1].progress = Progress(started=0, step=10, seconds=10)
    assert describe_the_end(statuses(jobs, capacity)) == f"All training ends in about {expected}."
