"""The shipped notebook, and what else people do in a kernel. The backbone is ours."""

import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
import pytest

from tests.api.kernel import drawn, printed, started_in
from tests.backbones import VOCABULARY, save_backbone

NOTEBOOK = Path(__file__).parents[2] / "keblm_ray/tutorial/notebook.ipynb"
INTERRUPT = """
import os, pathlib, signal, threading, time

def interrupt_at(file, text):
    def wait():
        path = pathlib.Path("runs/findings", file)
        while not (path.exists() and text in path.read_text()):
            time.sleep(0.1)
        os.killpg(os.getpgrp(), signal.SIGINT)  # As Jupyter's stop button does.
    threading.Thread(target=wait, daemon=True).start()
"""


@pytest.fixture
def cells(tmp_path):
    """Gives the notebook's code, with a tiny backbone that knows its words."""
    sources = [c.source for c in nbformat.read(NOTEBOOK, 4).cells if c.cell_type == "code"]
    words = set(re.findall(r"[a-z]{2,}", " ".join(sources).lower())) - set(VOCABULARY)
    save_backbone(tmp_path / "backbone", vocabulary=VOCABULARY + sorted(words))
    sources[0] += f"\nBACKBONE = {str(tmp_path / 'backbone')!r}"
    (tmp_path / "empty").mkdir()
    return sources


def test_the_notebook_is_valid_and_has_no_outputs():
    nbformat.validate(notebook := nbformat.read(NOTEBOOK, 4))
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.slow
def test_the_notebook_ends_in_a_tagger_and_its_kernel_can_run_again(cells, tmp_path):
    with started_in(tmp_path / "empty") as kernel:
        outputs = [kernel.run(cell) for cell in cells]
        _, _, _, matched, _, trained, _, _, tuned, tagged, marked = outputs

        [page] = drawn(matched)
        assert [mark.text for mark in page.iter("mark")][:3] == ["headache", "nausea", "fever"]
        assert [mark.text for mark in page.find_class("negated")][:2] == ["fever", "chest pain"]

        progress, summary = (page.text_content() for page in drawn(trained))
        assert re.search(r"mentions +done .* 60/60", progress)
        assert f"{kernel.value('run.after')['mention_f1']:.1%}" in summary
        assert "Reading vocabulary, notes." in printed(trained)
        assert len(printed(trained).splitlines()) < 10, "The libraries' output belongs in the log."
        assert "dev f1" in printed(tuned)
        found = {mark.text for mark in drawn(tagged)[0].iter("mark")}
        assert found >= {"belly pain", "breathlessness", "poor sleep"}

        spans = kernel.value("[[(s.text, s.concept_id, s.negated) for s in one] for one in marked]")
        assert ["belly pain", "F09", False] in spans[0]
        assert ["fever", "F02", True] in spans[0]
        assert ["poor sleep", "F22", False] in spans[1]
        assert drawn(marked)[0].findtext(".//mark") == "belly pain"

        assert "Nothing to train" in printed(kernel.run(cells[5]))
        again = kernel.run(
            "recipe['sources']['notes'] = notes[:20]\n"
            "changes = {'adapters.mentions.steps': 4}\n"
            "keblm_ray.run(recipe, out='runs/findings', overrides=changes)"
        )
        assert "Reading notes." in printed(again)
        assert re.search(r"mentions +done .* 4/4", drawn(again)[0].text_content())
        assert printed(kernel.run("print('still here')")) == "still here\n"
    assert [entry.name for entry in (tmp_path / "empty").iterdir()] == ["runs"]


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.parametrize("has_own_ray", [False, True])
def test_an_interrupted_cell_resumes_and_the_users_ray_stays(cells, tmp_path, has_own_ray):
    # These keep the user's Ray on this machine, as our private one is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    confined = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    start_ray = "import ray; ray.init('local', num_cpus=2, include_dashboard=False);"
    with (
        TemporaryDirectory(dir="/tmp") as short,  # Ray's sockets need a short path.
        started_in(tmp_path / "empty", HOME=str(tmp_path), RAY_TMPDIR=short, **confined) as kernel,
    ):
        recipe, call, _ = cells[5].replace("60", "900").rsplit("\n", 2)
        kernel.run("\n".join([*cells[:3], recipe, INTERRUPT, start_ray * has_own_ray]))
        run = tmp_path / "empty/runs/findings"
        # A stage may start between two renewals of the status, so only the log shows that.
        for sign in (("run.log", "Attempting to start training"), ("status.json", '"training"')):
            stopped = kernel.run(
                f"interrupt_at{sign!r}\n"
                f"try:\n    {call}\nexcept KeyboardInterrupt:\n    print('interrupted')"
            )
            assert printed(stopped).endswith("interrupted\n")
            assert json.loads((run / "status.json").read_text())["outcome"] == "stopped"
        assert list(run.glob("stages/mentions/*/checkpoint*"))

        resumed = kernel.run(call)
        assert "Waiting" not in printed(resumed)
        assert re.search(r"mentions +done .* 900/900", drawn(resumed)[0].text_content())

        kernel.run("import ray" if has_own_ray else start_ray)
        assert kernel.value("ray.get(ray.remote(num_cpus=2)(lambda: 7).remote(), timeout=120)") == 7
        kernel.run("ray.shutdown()")
