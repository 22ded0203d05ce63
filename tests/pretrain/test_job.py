import pytest

from keblm_ray.cluster.capacity import Group
from keblm_ray.pretrain.job import StageJob
from keblm_ray.runs.stage import Progress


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
