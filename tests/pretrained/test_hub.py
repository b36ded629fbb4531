"""Fetching, with the hub's own client, from a stand-in for Hugging Face on this machine."""

import errno
import hashlib
import http.server
import json
import os
import shutil
import threading
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.numpy
from huggingface_hub import constants, file_download

from tests.support.published import small_resnet

NAME = "some/model"
COMMIT = "a" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves the files in the server's `folder`, or its `error` as a status and a code. A 404 has `missing_code`."""

    def do_HEAD(self):
        path = self.server.folder / self.path.rpartition("/")[2]
        status, code = self.server.error or ((200, None) if path.is_file() else (404, self.server.missing_code))
        content = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", str(len(content)))
        self.send_header(*(("X-Error-Code", code) if code else ("ETag", hashlib.sha256(content).hexdigest())))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = Path(small_resnet()).resolve()
        server.error = None
        server.missing_code = "EntryNotFound"
        (server.folder / "README.md").write_text("---\ntags: []\nlicense: cc-by-nc-4.0\n---")
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("cache").resolve()))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        set_offline(monkeypatch, False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
    monkeypatch.undo()
    set_offline(monkeypatch, constants.HF_HUB_OFFLINE)


def set_offline(monkeypatch, is_offline):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    getattr(huggingface_hub.utils._http, "reset_sessions", lambda: None)()  # older clients read it once for a session


def shard(folder):
    weights = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"part{index % 2}.safetensors" for index, name in enumerate(weights)}
    for part in set(weight_map.values()):
        safetensors.numpy.save_file(
            {name: weights[name] for name in weights if weight_map[name] == part}, folder / part
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def save_transformers_resnet(folder):
    transformers = pytest.importorskip("transformers")
    settings = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    transformers.ResNetModel(settings).save_pretrained(folder)


def download_by_hand(folder):
    """Fill the cache as `hf download` does, without marks for the files that the model lacks."""
    root = Path("cache/models--some--model")
    shutil.copytree(folder, root / "snapshots" / COMMIT)
    (root / "refs").mkdir()
    (root / "refs/main").write_text(COMMIT)
    return root / "snapshots" / COMMIT


@pytest.fixture
def message(refusal):
    return lambda name=NAME: refusal("import", name, "model.npw").splitlines()[-1]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_licence_is_shown_until_the_weights_have_been_fetched(netapix, hub, monkeypatch, is_sharded):
    if is_sharded:
        shard(hub.folder)
    assert "licence is cc-by-nc-4.0" in netapix("import", NAME, "a.npw").stderr
    max(Path("cache").glob("*/snapshots/*/*.safetensors")).unlink()  # as after an interrupted download
    assert "licence is cc-by-nc-4.0" in netapix("import", NAME, "a.npw").stderr
    set_offline(monkeypatch, True)
    assert netapix("import", NAME, "a.npw").stderr.startswith("Wrote")


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_whole_snapshot_serves_offline(netapix, hub, monkeypatch, message, is_sharded):
    if is_sharded:
        shard(hub.folder)
    snapshot = download_by_hand(hub.folder)
    set_offline(monkeypatch, True)
    assert netapix("import", NAME, "a.npw").stderr.startswith("Wrote")
    lost = max(snapshot.glob("*.safetensors"))
    lost.unlink()
    (snapshot / "README.md").unlink()
    assert f"its {lost.name} has not been fetched, and HF_HUB_OFFLINE" in message()


def test_a_mirror_may_lack_only_the_rare_processor(netapix, hub, message):
    save_transformers_resnet(hub.folder)
    hub.missing_code = None
    assert "its preprocessor_config.json has not been fetched" in message()
    (hub.folder / "preprocessor_config.json").write_text('{"size": 32}')
    assert "32x32" in netapix("import", NAME, "a.npw").stderr


def test_a_processor_that_may_exist_is_warned_of(netapix, hub, monkeypatch):
    save_transformers_resnet(hub.folder)
    download_by_hand(hub.folder)
    set_offline(monkeypatch, True)
    assert "preprocessor_config.json is not in the cache" in netapix("import", NAME, "a.npw").stderr
    set_offline(monkeypatch, False)
    netapix("import", NAME, "a.npw")
    set_offline(monkeypatch, True)
    assert netapix("import", NAME, "a.npw").stderr.startswith("Wrote")


@pytest.mark.parametrize(
    ("error", "remedy"),
    [((403, "GatedRepo"), "accept its terms"), ((404, "RepoNotFound"), "check the name"), ((403, None), "status 403")],
)
def test_each_refusal_has_its_remedy(hub, message, error, remedy):
    hub.error = error
    assert remedy in message()


def test_a_hub_that_is_down(hub, message):
    hub.shutdown()
    hub.server_close()
    assert "cannot be reached; try again online" in message()


def test_a_cache_that_cannot_be_written(netapix, hub, monkeypatch, message):
    Path("file").write_text("")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("file/cache").resolve()))
    assert "cannot be saved in" in message() and "set HF_HUB_CACHE" in message()


@pytest.mark.parametrize(
    "error",
    [OSError(errno.ENOSPC, "full"), RuntimeError(f"Data processing error: {os.strerror(errno.ENOSPC)} (os error 28)")],
)
def test_a_full_disk(hub, monkeypatch, message, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(file_download, "http_get", fail)
    assert "free some space" in message()


def test_a_missing_shard_is_named(hub, message):
    shard(hub.folder)
    (hub.folder / "part1.safetensors").unlink()
    assert "it lacks part1.safetensors" in message("tiny") and "it lacks part1.safetensors" in message()


@pytest.mark.parametrize("name", ["models/run--2", "models/run..2", "models/run.git", "models/run-", "models/run"])
def test_a_missing_folder_is_called_missing(hub, monkeypatch, message, name):
    set_offline(monkeypatch, True)
    assert "there is no such" in message(name)
