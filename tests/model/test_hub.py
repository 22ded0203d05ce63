import shutil
import socket
from functools import cache
from types import SimpleNamespace

from requests import Session
from requests.adapters import HTTPAdapter

from keblm_ray.model import hub
from keblm_ray.model.loader import find_backbone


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
