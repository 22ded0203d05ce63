"""What a command stores is no more readable than what it has read."""

from pathlib import Path

import pytest

from tests.tasks.corpora import write_tasks

pytestmark = pytest.mark.usefixtures("usual_umask")


def open_to_others(folder):
    """Lists what others could read in a folder. Its log has no text of the user's."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".log")
    return [str(path) for path in (Path(folder), *files) if path.stat().st_mode & 0o077]


@pytest.mark.usefixtures("without_ray", "one_worker")
def test_a_run_is_as_private_as_its_most_private_source(keblm):
    keblm("prepare", "recipe.yaml", "--out", "earlier")
    assert Path("earlier").stat().st_mode & 0o777 == 0o755

    Path("diseases.hpoa").chmod(0o600)
    keblm("prepare", "recipe.yaml", "--out", "earlier")
    assert Path("earlier").stat().st_mode & 0o777 == 0o700

    keblm("run", "recipe.yaml", "--out", "private")
    assert list(Path("private/tables").rglob("*.parquet"))
    assert open_to_others("private") == []


def test_what_is_made_from_private_labels_is_private(keblm, project):
    write_tasks(project.folder)
    Path("linking-dev.tsv").chmod(0o600)
    task = "linking.yaml", "--model", "backbone"
    keblm("finetune", *task, "--out", "tuned", "workers=1", "epochs=1")
    keblm("compare", "linking.yaml", "--model", "tuned", "--baseline", "backbone", "--out", "gain")
    keblm("report", "tuned", "--errors", "5", "--out", "errors.html")
    assert open_to_others("tuned") == open_to_others("gain") == open_to_others("errors.html") == []
