import os
import shutil
import socket
import subprocess
import sys
from functools import cache
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

import numpy as np
import pytest
from requests import Session
from requests.adapters import HTTPAdapter

import keblm_ray
from keblm_ray.errors import InputError
from keblm_ray.model import hub
from keblm_ray.model.loader import find_backbone
from tests.model.encoders import add_modules, published_vectors, write_json


def test_a_silent_hub_is_asked_once_and_the_cache_serves(project, monkeypatch, caplog):
    repository, commit = project.folder / "models--lab--tiny", "0" * 40
    shutil.copytree(project.folder / "backbone", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    asked = []

    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"

        def send(adapter, request, **options):
            asked.append(request.url)
            assert request.url.startswith(endpoint)
            return real(adapter, request, **options)

        real = HTTPAdapter.send
        monkeypatch.setattr(HTTPAdapter, "send", send)
        monkeypatch.setattr(hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("transformers.utils.hub._is_offline_mode", False)
        monkeypatch.setattr("transformers.utils.hub.TRANSFORMERS_CACHE", str(project.folder))
        monkeypatch.setattr(hub, "get_session", Session)
        monkeypatch.setattr(hub, "SECONDS_TO_ANSWER", 0.1)
        monkeypatch.setattr(hub, "_is_reachable", cache(hub._is_reachable.__wrapped__))
        monkeypatch.setattr(hub, "time", SimpleNamespace(monotonic=lambda: 0))
        assert find_backbone("lab/tiny").revision == commit
    assert asked == [f"{endpoint}/"]
    assert caplog.messages == ["The Hugging Face Hub does not answer, so only its cache is used."]


COMMIT = "1" * 40
TEXTS = ["big kidney", "liver " * 99]


class Mirror(BaseHTTPRequestHandler):
    """Serves a folder as `lab/tiny`. Like a real mirror, it sends no error code with a 404."""

    def do_HEAD(self):
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        file = self.server.folder / name
        self.server.asked.append(name)
        content = file.read_bytes() if file.is_file() else b""
        status = self.server.fault(name) or (200 if file.is_file() else 404)
        self.send_response(status)
        if status == 200:
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", sha1(content).hexdigest())
        self.send_header("Content-Length", len(content) if status == 200 else 0)
        self.end_headers()
        return content if status == 200 else b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(project, monkeypatch):
    """The hub's cache has what transformers alone downloads of the project's backbone."""
    repository = project.folder / "hub/models--lab--tiny"
    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.folder, server.asked, server.fault = project.folder / "backbone", [], lambda name: None
    server.snapshot = shutil.copytree(server.folder, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("transformers.utils.hub.TRANSFORMERS_CACHE", str(repository.parent))
    monkeypatch.setattr(hub, "is_local_only", lambda name: server.is_silent)
    server.is_silent = True
    find_backbone("lab/tiny")  # From now on transformers, which is offline here, is not needed.

    server.is_silent = False
    monkeypatch.setattr(hub.constants, "ENDPOINT", endpoint)
    monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template)
    session = Session()
    session.adapters = {f"{endpoint}/": HTTPAdapter()}  # It can reach nothing else.
    monkeypatch.setattr("huggingface_hub.utils._http.get_session", lambda: session)
    Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        yield server
        server.shutdown()


@pytest.mark.parametrize("is_sentence_encoder", [True, False])
def test_what_the_hub_has_said_once_serves_when_it_is_silent(mirror, is_sentence_encoder):
    if is_sentence_encoder:
        add_modules(mirror.folder, dense=8, pickled=True, normalize=True)
    expected = keblm_ray.load(mirror.folder).embed(TEXTS)
    mirror.is_silent = True
    with pytest.raises(InputError, match=f"modules.json.* If {mirror.snapshot} has all"):
        keblm_ray.load("lab/tiny")

    for mirror.is_silent in (False, False, True):
        np.testing.assert_array_equal(keblm_ray.load("lab/tiny").embed(TEXTS), expected)
    assert mirror.asked.count("config_sentence_transformers.json") == is_sentence_encoder
    assert mirror.asked.count("modules.json") == 1 + is_sentence_encoder  # A HEAD, and any GET.


@pytest.mark.parametrize(
    ("status", "file"),
    [(503, "modules.json"), (403, "2_Dense/model"), (429, "config_sentence"), (404, "")],
)
def test_a_fault_of_the_hub_is_not_taken_for_a_missing_file(mirror, monkeypatch, status, file):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    add_modules(mirror.folder, dense=8, prompt="query: ")
    mirror.fault = lambda name: status if name.startswith(file) else None
    with pytest.raises(InputError, match=f"{file}.* The Hugging Face Hub does not say"):
        keblm_ray.load("lab/tiny")
    mirror.fault = lambda name: None
    expected = keblm_ray.load(mirror.folder).embed(TEXTS)
    np.testing.assert_array_equal(keblm_ray.load("lab/tiny").embed(TEXTS), expected)


def test_an_encoder_on_the_hub_without_a_backbone_is_refused_by_its_module(mirror):
    (mirror.folder / "config.json").unlink()
    shutil.rmtree(mirror.snapshot)
    write_json(mirror.folder / "modules.json", [{"path": "", "type": "custom_st.Transformer"}])
    with pytest.raises(InputError, match=r"lab/tiny has the module custom_st\.Transformer"):
        keblm_ray.load("lab/tiny")


def test_a_whole_download_needs_no_hub(mirror):
    mirror.is_silent = True
    (mirror.snapshot / ".gitattributes").touch()
    expected = keblm_ray.load(mirror.folder).embed(TEXTS)
    np.testing.assert_array_equal(keblm_ray.load("lab/tiny").embed(TEXTS), expected)


def test_minilm_gives_its_published_vectors(tmp_path):
    name, online = "sentence-transformers/all-MiniLM-L6-v2", {"HF_HUB_OFFLINE": "0"}
    environment = {"env": os.environ | online, "cwd": tmp_path}
    probe = f"from keblm_ray.model import hub; exit(not hub.local_folder({name!r}, None))"
    if subprocess.run([sys.executable, "-c", probe], **environment).returncode:
        pytest.skip("The Hugging Face Hub cannot be reached.")
    texts = ["renal cyst", "heart attack", "No fever. " * 100 + "She has a cough. " * 100]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    command = sys.executable, "-m", "keblm_ray", "embed", name, "texts.txt", "--out", "v.npy"
    subprocess.run(command, check=True, **environment)
    ours = np.load(tmp_path / "v.npy")
    np.testing.assert_allclose(
        ours, published_vectors(texts, {name: None}, **online)[name], atol=1e-5
    )
    assert ours[0] @ ours[1] == pytest.approx(0.13, abs=0.01)
