"""Sources at a web address, from a real server on this machine."""

import gzip
import hashlib
import io
import logging
import os
import random
import shutil
import threading
import traceback
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

import pytest

from keblm_ray.errors import InputError, without_secrets
from keblm_ray.sources.dictionaries import name_source, read_names
from keblm_ray.sources.reading import downloading, files
from keblm_ray.sources.reading.locating import forget_addresses, locate
from keblm_ray.store import Location
from keblm_ray.store.addresses import Address, escaped

NAMES = b"concept_id,name\nK1,big kidney\nH2,small heart\n"
LATER = NAMES.replace(b"small", b"large")
SHA256 = hashlib.sha256(NAMES).hexdigest()
LOGIN_PAGE = b"<!DOCTYPE html><html><form action='/login'></form></html>"


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(downloading, "FIRST_WAIT", 0)


def names(path, **keys):
    """Reads a dictionary as a new command would."""
    forget_addresses()
    return sorted(read_names(name_source({"path": path, **keys})).all["name"].to_pylist())


def cached_files():
    return [file for file in Path(os.environ["KEBLM_CACHE"]).rglob("*") if file.is_file()]


def zipped(entries):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return content.getvalue()


def test_a_file_is_downloaded_once_and_again_when_it_changes(web, capsys, caplog, usual_umask):
    address = web.put("my names.csv", NAMES)
    assert names(address) == names(address) == ["big kidney", "small heart"]
    assert web.answers == [200, 304]
    assert "Downloading my names.csv: 100%" in capsys.readouterr().err
    assert not any(file.stat().st_mode & 0o077 for file in cached_files())

    web.put("my names.csv", LATER)
    assert names(address) == ["big kidney", "large heart"]
    assert not caplog.messages
    web.stop()
    assert names(address) == ["big kidney", "large heart"]
    assert "Connection refused. The copy in the cache is used." in caplog.text


def test_with_a_checksum_no_server_is_asked_again(web):
    assert names(web.put("names.csv", NAMES), sha256=f"sha256:{SHA256.upper()}")
    web.put("names.csv", LATER)
    for path in ("names.csv", "moved/names.csv?signed=anew", "download?id=7"):
        assert names(f"{web.root}/{path}", sha256=SHA256) == ["big kidney", "small heart"]
    assert web.answers == [200]


def test_a_server_that_only_has_dates(tmp_path):
    """Python's own server is independent of ours."""
    (file := tmp_path / "names.csv").write_bytes(NAMES)
    os.utime(file, (1e9, 1e9))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/names.csv"
        names(address)
        written = locate(address).size_and_time()
        assert "small heart" in names(address)
        assert locate(address).size_and_time() == written
        for content, name in ((LATER, "large heart"), (NAMES, "small heart")):  # In one second.
            file.write_bytes(content)
            assert name in names(address)
        with pytest.raises(InputError, match="gives a web page"):
            names(address.removesuffix("names.csv"))
        server.shutdown()


@pytest.mark.parametrize("lack", ["has_etag", "has_length"])
def test_an_answer_that_cannot_be_confirmed_is_downloaded_again(web, lack):
    address = web.put("names.csv", NAMES, **{lack: False})
    names(address)
    names(address)
    assert web.answers == [200, 200]


@pytest.mark.parametrize(
    ("page", "keys", "message"),
    [
        ({"body": NAMES * 9999, "cuts": 9}, {}, r"was cut off after 224,977 of 449,955 bytes"),
        ({"body": NAMES, "cuts": 9, "is_chunked": True}, {}, "was cut off"),
        ({"body": LOGIN_PAGE, "is_chunked": True}, {}, "gives a web page"),
        ({"body": LATER}, {"sha256": SHA256}, f"has the SHA-256 .*, where sha256 says {SHA256}"),
        ({"body": NAMES, "cuts": 9, "has_length": False}, {"sha256": SHA256}, "has the SHA-256"),
        ({"status": 404}, {}, "the server answers 404 Not Found"),
        ({"status": 503}, {}, "the server answers 503 Service Unavailable"),
        ({"body": NAMES, "status": 206}, {}, "the server answers 206"),
        ({"body": NAMES, "login": "me:other"}, {}, "401 Unauthorized. Give a user"),
        ({"body": LOGIN_PAGE}, {}, "gives a web page"),
        ({"body": LOGIN_PAGE}, {"sha256": SHA256}, "gives a web page"),
        ({"body": b"<script>go()", "headers": {"Content-Type": "text/html"}}, {}, "a web page"),
        ({"body": b"version https://git-lfs.github.com/spec/v1\n"}, {}, "a pointer of Git LFS"),
        ({"body": b""}, {}, "gives an empty file"),
        ({"status": 302, "headers": {"Location": "names.csv?t=SECRET"}}, {}, "too many redirects"),
        ({"status": 302, "headers": {"Location": "/gone?t=SECRET"}}, {}, "404 Not Found"),
        ({"status": 302, "headers": {"Location": "file:///x?t=SECRET"}}, {}, "invalid schema"),
        ({"status": 302, "headers": {"Location": "http://[?t=SECRET"}}, {}, "cannot be reached"),
    ],
)
def test_a_failed_download_leaves_nothing_and_tells_no_secret(web, caplog, page, keys, message):
    caplog.set_level(logging.DEBUG)
    public = web.put("names.csv", **page)
    with pytest.raises(InputError, match=f"^{public} .*{message}") as failure:
        names(public.replace("//", "//me:SECRET@") + "?token=SECRET", **keys)
    shown = traceback.format_exception_only(failure.value)
    assert "SECRET" not in f"{shown} {failure.value!r} {caplog.text}"
    assert failure.value.__suppress_context__
    assert not cached_files()


def test_a_cut_download_is_tried_again_and_never_replaces_a_whole_one(web):
    address = web.put("names.csv", NAMES, cuts=1)
    assert "small heart" in names(address)
    web.put("names.csv", LATER, cuts=9)
    with pytest.raises(InputError, match="was cut off"):
        names(address)
    for page in ({"body": LOGIN_PAGE}, {"status": 403}):
        web.put("names.csv", **page)
        assert "small heart" in names(address)


def test_a_login_and_a_signature_reach_their_server_alone(web):
    web.put("signed/3f9a", NAMES, query="sig=a%2Bb%3D")
    web.put("names.csv", status=302, headers={"Location": "/signed/3f9a?sig=a%2Bb%3D"})
    web.pages["names.csv"].login = "me:p@ss/word"
    assert names(f"{web.root}/names.csv".replace("//", "//me:p@ss%2Fword@"))
    assert not any(b"sig=" in file.read_bytes() for file in cached_files())


@pytest.mark.parametrize(
    ("path", "headers", "expected"),
    [
        ("get.php", {"Content-Disposition": 'attachment; filename="a b.csv"'}, "a b.csv"),
        ("get", {"Content-Disposition": "attachment; filename*=UTF-8''%C3%A4.csv"}, "ä.csv"),
        ("v1.2", {"Content-Disposition": 'attachment; filename="../../up.csv"'}, "up.csv"),
        ("export", {"Content-Type": "text/csv; charset=utf-8"}, "export.csv"),
        ("ours.csv", {"Content-Disposition": "attachment; filename=theirs.bin"}, "ours.csv"),
    ],
)
def test_the_server_names_a_file_whose_address_does_not(web, path, headers, expected):
    address = web.put(path, NAMES, headers=headers) + "?id=7"
    assert names(address)
    assert locate(address).path.endswith(f"/downloads/{SHA256}/{expected}")


@pytest.mark.parametrize("name", ["names.csv", "names.csv.gz"])
def test_a_servers_compression_is_undone_unless_it_is_the_files_own(web, name):
    assert names(web.put(name, gzip.compress(NAMES), headers={"Content-Encoding": "gzip"}))


def test_an_answer_may_come_in_small_chunks(web):
    assert names(web.put("names.csv", b"\n" + NAMES, is_chunked=True) + "#top")


def test_a_container_is_known_by_its_first_bytes(web):
    assert names(web.put("files/1", zipped({"names.csv": NAMES})))
    assert names(web.put("files/2", gzip.compress(NAMES)), format="table")
    with pytest.raises(InputError, match=r"gives something other than a \.zip file"):
        names(web.put("all.zip", '{"error": "Log in."}'))


def test_an_address_may_lead_into_an_archive(web):
    archive = zipped({"a b/old.csv": NAMES, "a b/new.csv": LATER})
    address, sha256 = web.put("all.ZIP", archive, query="t=1"), hashlib.sha256(archive).hexdigest()
    assert "small heart" in names(f"{address}/a b/old.csv?t=1")
    assert "large heart" in names(f"{address}/a%20b/n*.csv?t=1", sha256=sha256)
    with pytest.raises(InputError, match=r"all\.ZIP/none\.csv does not exist"):
        names(f"{address}/none.csv?t=1")
    assert web.downloads == 1


@pytest.mark.parametrize("keys", [{}, {"sha256": SHA256}])
def test_a_cached_file_that_was_edited_or_deleted_is_downloaded_again(web, keys):
    address = web.put("names.csv", NAMES)
    for damage in (lambda file: file.write_bytes(LATER), Path.unlink, Path.touch):
        damage(Path(locate(address, **keys).path))
        assert "small heart" in names(address, **keys)
    assert web.downloads == 3


@pytest.mark.parametrize("sha256", [None, SHA256])
def test_those_who_ask_at_once_share_one_download(web, sha256):
    """The lock is the operating system's, and holds between threads as between processes."""
    address = Address.of(web.put("names.csv", NAMES, seconds=0.3, has_etag=False))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: downloading.download(address, sha256), range(4)))
    assert [file.read_bytes() for file in found] == [NAMES] * 4
    assert web.answers == [200]


def test_a_large_file_is_the_same_source_on_another_machine(web, monkeypatch, tmp_path):
    monkeypatch.setattr(files, "HASHED_WHOLE", 10)
    monkeypatch.setattr(files, "HASHED_END", 4)
    source, signatures = name_source(web.put("names.csv", NAMES)), []
    for content in (NAMES, NAMES, LATER):
        shutil.rmtree(os.environ["KEBLM_CACHE"])
        web.put("names.csv", content)
        copy = source.for_workers(Location.of(tmp_path / "shared"))
        signatures += [source.files()[0].signature(), copy.files()[0].signature()]
    assert len(set(signatures[:4])) == 1
    assert signatures[3] != signatures[4] == signatures[5]


def test_the_cache_may_be_an_object_store(web, store, monkeypatch):
    monkeypatch.setenv("KEBLM_CACHE", "s3://bucket/cache")
    address = web.put("names.csv", NAMES)
    assert names(address) == names(address) == ["big kidney", "small heart"]
    assert web.answers == [200, 304]
    assert str(locate(address)) == f"s3://bucket/cache/downloads/{SHA256}/names.csv"


def test_a_checksum_also_holds_for_a_local_file(tmp_path):
    (file := tmp_path / "names.csv").write_bytes(NAMES)
    assert names(file, sha256=SHA256)
    with pytest.raises(InputError, match="is a folder"):
        names(tmp_path, sha256=SHA256)
    with pytest.raises(InputError, match="64 hexadecimal digits"):
        names(file, sha256=SHA256[:32])
    file.write_bytes(NAMES + b"L3,sore liver\n")
    with pytest.raises(InputError, match=f"where sha256 says {SHA256}"):
        names(file, sha256=SHA256)


def test_no_way_to_write_a_secret_shows_it():
    rng = random.Random(0)

    def secret(marks):
        return "SECRET".join("".join(rng.choices(marks, k=rng.randrange(3))) for _ in range(3))

    for _ in range(500):
        login = rng.choice(["", secret("@: '\"%é") + "@", f"me:{secret('@:/?# ')}@"])
        name = rng.choice(["a.csv", "a b's.csv", "é.zip/in side/*.csv"])
        query = rng.choice(
            ["", f"?t={secret('@:/?#& ')}", f"?url=http://h/a.zip/b&k={secret(' ')}"]
        )
        given = f"{rng.choice(['http', 'HTTPS'])}://{login}host/{name}{query}"
        try:
            shown = without_secrets(escaped(given))
        except ValueError as error:
            assert set("/?#") & set(login) or (login and "@" in query)
            assert "SECRET" not in str(error)  # noqa: PT017
        else:
            assert shown.partition("://")[2] == f"host/{quote(name, safe='/*')}", given
            assert "SECRET" not in f"{Address.of(given)} {Address.of(given)!r}"
