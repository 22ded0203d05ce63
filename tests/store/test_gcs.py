"""A run in Google Cloud Storage, as `gcs.py` emulates it."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest
import requests

import keblm_ray
from keblm_ray.pretrain.publish import publish_model
from keblm_ray.store import Location
from keblm_ray.store.lease import hold_lease
from tests.cluster.machines import ROOT, free_port, listens, until


@pytest.fixture
def bucket():
    """Gives a function from a path to its URI."""
    port = free_port()
    with subprocess.Popen([sys.executable, "-m", "tests.store.gcs", str(port)], cwd=ROOT) as server:
        try:
            until(lambda: listens(port), 60)
            assert requests.get(f"http://127.0.0.1:{port}/storage/v1/b/bucket").status_code == 403
            options = f"endpoint_override=127.0.0.1:{port}&scheme=http&retry_limit_seconds=2"
            yield lambda path: f"gs://anonymous@bucket/{path}?{options}"
        finally:
            server.kill()


def test_a_model_is_made_and_loaded_there(bucket, project, monkeypatch):
    monkeypatch.setenv("KEBLM_STORE_SECONDS", "0")
    Location.of(bucket("terms.obo")).write_bytes((project.folder / "terms.obo").read_bytes())
    remote = replace(project, uri=bucket("runs/a"))
    plan = remote.finished(f"sources.terms.path={bucket('terms.obo')}")
    with hold_lease(plan.run.root):
        publish_model(plan)
    assert plan.final.fingerprint == project.plan().final.fingerprint
    assert not [x for x in plan.run.root.files() if re.search(r"drivers|scratch|model\.next", x)]
    assert keblm_ray.load(plan.run.model.uri).embed(["a"]).shape == (1, 32)
