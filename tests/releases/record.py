"""`python -m tests.releases.record` stores what this version writes, for later ones to open."""

import json
import socket
import subprocess
import sys
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import keblm_ray
from keblm_ray.pretrain import pipeline
from keblm_ray.store.record import FORMAT
from tests.project import JOINT, Project, everywhere
from tests.tasks.corpora import write_tasks
from tests.train.workers import interrupt, joined, train_to_the_end

STEPS = 8
SHORT = [
    *everywhere(f"steps={STEPS}"),
    *everywhere("log_every=2"),
    "consolidate.checkpoint_every=4",
]
RUNS = {"recipe": SHORT, "joint": [JOINT, f"joint.steps={STEPS}"]}
UNFINISHED = [*SHORT, "consolidate.lr=1e-2"]
FINETUNE = ["finetune", "pairs.yaml", "--model", "runs/recipe", "--out", "runs/tuned", "epochs=1"]
TEXTS = ["big kidney", "the heart is small"]


def unpack(name, folder):
    """Extracts an archive of this folder, and returns the project in it."""
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return Project(Path(folder))


def answers():
    """Returns the vectors and probabilities of the models in the working folder's `runs`."""
    vectors = {name: keblm_ray.load(f"runs/{name}").embed(TEXTS).tolist() for name in RUNS}
    [label] = keblm_ray.load("runs/tuned").predict([TEXTS])
    return vectors | {"tuned": list(label.probabilities.values())}


def record(folder):
    write_tasks(Project.create(folder).folder)
    for name, overrides in RUNS.items():
        project = Project(folder, name)
        project.opened(*overrides)
        for stage in (plan := project.prepared(*overrides)).stages:
            train_to_the_end(stage, STEPS)
        pipeline.run(plan)
    subprocess.run([sys.executable, "-m", "keblm_ray", *FINETUNE], check=True)

    unfinished = Project(folder).plan(*UNFINISHED).final
    train_to_the_end(unfinished, STEPS)
    expected = answers() | {"resumed": unfinished.result().after}
    unfinished.folder.delete()
    interrupt(unfinished, STEPS, at=5)
    Path("expected.json").write_text(json.dumps(expected))


def without_this_machine(folder):
    Path("runs/tuned/study.log").unlink()
    for file in (*folder.glob("runs/**/*.json"), *folder.glob("runs/*/recipe.yaml")):
        text = file.read_text().replace(str(folder), "../..")
        file.write_text(
            text.replace(socket.gethostname(), "a laptop") if file.stem == "status" else text
        )


if __name__ == "__main__":
    archive = Path(__file__).with_name(f"format-{FORMAT}.tar.xz")
    with TemporaryDirectory() as scratch:
        (folder := Path(scratch, "project").resolve()).mkdir()
        with chdir(folder), joined(Path(scratch, "rendezvous"), 0, 1):
            record(folder)
            without_this_machine(folder)
        with tarfile.open(archive, "x:xz") as tar:
            tar.add(folder, ".", filter=lambda entry: entry.replace(uname="", gname="", deep=False))
