"""Models given as hf:// addresses, from an offline cache and from a mock of the Hub."""

import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import onnx
import pytest
from frontends.support import assert_same, floats, make_model, run_strop
from huggingface_hub import constants, file_download, utils
from onnx.helper import make_node
from portable import symlink

import strop

X, COMMIT = floats(300), "c0ffee" * 6 + "abcd"


@pytest.fixture(autouse=True)
def _new_session():
    """Older releases keep a session, which remembers whether it is offline."""
    if hasattr(utils, "reset_sessions"):
        utils.reset_sessions()


@pytest.fixture
def files(tmp_path):
    model = make_model([make_node("Add", ["x", "w"], ["y"])], {"x": X}, {"w": X})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    return {f"onnx/{name}": (tmp_path / name).read_bytes() for name in ("model.onnx", "model.onnx_data")}


@pytest.fixture
def offline_cache(files, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--org--net"
    for folder in ("blobs", "refs", f"snapshots/{COMMIT}/onnx"):
        (repository / folder).mkdir(parents=True)
    for revision in ("main", "v1"):
        (repository / "refs" / revision).write_text(COMMIT)
    for number, (name, content) in enumerate(files.items()):
        (repository / "blobs" / str(number)).write_bytes(content)
        symlink(repository / "snapshots" / COMMIT / name, f"../../../blobs/{number}")


@pytest.fixture
def mock_hub(files, tmp_path, monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            _, _, repository, _, revision, name = (self.path + "/" * self.path.startswith("/api") * 5).split("/", 5)
            faults = {
                "Repo": repository != "net",
                "Revision": revision not in ("main", COMMIT),
                "Entry": name not in files,
            }
            fault = next((f"{kind}NotFound" for kind, is_so in faults.items() if is_so), None)
            body = b"" if fault else files[name]
            self.send_response(404 if fault else 200)
            headers = {"X-Error-Code": fault} if fault else {"X-Repo-Commit": COMMIT, "ETag": f'"{len(body)}"'}
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
        }
        settings |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        # Older releases keep a copy, and would ask the real Hub.
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield
        server.shutdown()


@pytest.mark.parametrize("address", ["net/onnx/model.onnx", "net@v1/onnx/model.onnx", "net/onnx/model.onnx@v1"])
def test_a_cached_model_needs_no_network(offline_cache, address):
    assert_same(run_strop(f"hf://org/{address}", {"x": X}), [X * 2])
    assert strop.tasks(f"hf://org/{address}")[0].models == ("net",)


def test_data_in_the_store_that_repositories_share(offline_cache, tmp_path):
    repository, store = tmp_path / "hub" / "models--org--net", tmp_path / "hub" / "blobs" / "ab"
    store.mkdir(parents=True)
    symlink(repository / "blobs" / "1", (repository / "blobs" / "1").rename(store / "abcd"))
    for source in ("hf://org/net/onnx/model.onnx", repository / "snapshots" / COMMIT / "onnx" / "model.onnx"):
        assert_same(run_strop(source, {"x": X}), [X * 2])


def test_external_data_is_fetched_too(mock_hub):
    assert_same(run_strop("hf://org/net/onnx/model.onnx", {"x": X}), [X * 2])


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("org/net", "names no file"),
        ("org/other/onnx/model.onnx", "no such repository"),
        ("org/net@v9/onnx/model.onnx", "no revision 'v9'"),
        ("org/net/model.onnx", "no such file"),
    ],
)
def test_what_the_hub_lacks(mock_hub, address, message):
    with pytest.raises(strop.ModelError, match=message):
        strop.compile(f"hf://{address}")


def test_without_the_network_or_the_extra(offline_cache, monkeypatch):
    with pytest.raises(strop.ModelError, match="not in the cache, and the Hub cannot be reached"):
        strop.compile("hf://org/net/other.onnx")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(strop.ModelError, match=r"needs huggingface_hub.*pip install .huggingface_hub>="):
        strop.compile("hf://org/net/onnx/model.onnx")
