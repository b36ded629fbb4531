"""`serve`, in a process of its own."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support import tasks
from tests.support.networks import write
from tests.support.photos import CONFIG, photos
from tests.support.processes import ask, serving


def test_photos(netapix, refusal):
    netapix("train", write("net.npx", CONFIG), photos())
    paths = sorted(Path("photos").rglob("*.png"))
    expected = [json.loads(line) for line in netapix("run", *paths, "weights/best.npw", "--json").stdout.splitlines()]
    with serving("weights/best.npw", "--max-body", "1") as address:
        assert address.startswith("http://127.0.0.1:") and ask(address, "/health") == (200, {"status": "ok"})
        assert ask(address, "/model")[1]["classes"] == ["blue", "green", "red"]
        for body, cause in [
            (b"", "empty"), (b"photos/red/0.png", "not an image"), (paths[0].read_bytes()[:60], "damaged"),
            ({"rows": [{"path": "photos/red/0.png"}]}, "an image as the body"),
        ]:  # fmt: skip
            status, answer = ask(address, body=body)
            assert status == 400 and cause in answer["error"]
        assert ask(address, body=b"", **{"Content-Length": str(2**20 + 1)})[0] == 413
        assert ask(address, "/health", Host="rebound.example")[0] == 400
        assert "cannot listen" in refusal("serve", "weights/best.npw", "--port", urlsplit(address).port)
        with ThreadPoolExecutor(8) as clients:
            answers = list(clients.map(lambda path: ask(address, body=path.read_bytes())[1][0], paths))
    for ours, theirs in zip(answers, expected, strict=True):
        assert ours.keys() == theirs.keys() and ours["output"] == pytest.approx(theirs["output"], abs=1e-5)


def test_rows(netapix):
    netapix("init", tasks.plots(), "--set", "folds=2", "--set", "epochs=10")
    netapix("train", "net.npx", "plots.csv")
    good = [{"<b>size</b>": 2, "noise": None}, {"noise": 0, "<b>size</b>": "-2", "other": 1}]
    with serving("weights/best.npw") as address:
        for body, cause in [
            ({"rows": [{"noise": 1}]}, "<b>size</b>"), ({"rows": [good[0] | {"noise": "loud"}]}, "loud"),
            ({"rows": [good[0] | {"noise": [1]}]}, "row 0"), ({"rows": []}, "JSON like"), (b"{", "is none"),
        ]:  # fmt: skip
            status, answer = ask(address, body=body)
            assert status == 400 and cause in answer["error"]
        status, answers = ask(address, body={"rows": good})
    assert status == 200 and [answer["label"] for answer in answers] == [tasks.MARKUP, tasks.FORMULA]
