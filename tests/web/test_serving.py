"""`serve`, in a process of its own."""

import csv
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from PIL import Image, PngImagePlugin

import netapix as nx
from netapix import limits
from netapix.errors import DataError
from netapix.web import hosts
from netapix.web.requests import Body, TooLargeError
from netapix.web.service import Service
from tests.support import tasks
from tests.support.networks import write
from tests.support.photos import CONFIG, photos
from tests.support.processes import NETAPIX, ask, environment, serving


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
        assert "cannot listen" in refusal("serve", "weights/best.npw", "--port", urlsplit(address).port)
        assert "no name or address" in refusal("serve", "weights/best.npw", "--host", "127.0..1")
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


@pytest.fixture
def weights():
    nx.save((nx.nn.Input(2) >> nx.nn.Connected(1)).create(), "tiny.npw")
    return "tiny.npw"


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("ip", ["127.0.0.1", "::1"])
def test_only_the_names_that_are_allowed_get_an_answer(weights, ip):
    if ":" in ip and not has_ipv6():
        pytest.skip("there is no IPv6 on loopback")
    with serving(weights, "--host", ip, "--allow-host", "model.example", "--device", "reference") as address:
        for host in (urlsplit(address).netloc, "localhost:8000", "Model.Example:443"):
            assert ask(address, "/health", Host=host)[0] == 200
        status, reply = ask(address, body={"inputs": [[1, 2]]}, Host="rebound.example:80")
    assert status == 400 and "--allow-host rebound.example" in reply["error"]


@pytest.mark.parametrize(
    ("ip", "named", "host", "is_allowed"),
    [
        ("::1", [], "rebound.example", False),
        ("::1", [], "[::1]:8000", True),
        ("::ffff:127.0.0.1", [], "rebound.example", False),
        ("127.0.0.2", [], "localhost.rebound.example", False),
        ("127.0.0.1", [], "127.0.0.1.rebound.example", False),
        ("127.0.0.1", ["*.model.example"], "a.model.example.", True),
        ("127.0.0.1", ["*.model.example"], "amodel.example", False),
        ("127.0.0.1", ["model.example:8443"], "model.example", True),
        ("0.0.0.0", [], "any.example", True),
        ("0.0.0.0", ["model.example"], "any.example", False),
    ],
)
def test_the_rule_for_hosts(ip, named, host, is_allowed):
    assert hosts.is_allowed(host, hosts.allowed_hosts(ip, ip, named)) == is_allowed


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_sigterm_ends_the_server_while_an_upload_stalls(weights):
    command = [*NETAPIX, "serve", weights, "--port", "0", "--device", "reference"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        try:
            port = urlsplit(server.stdout.readline().split()[-1]).port
            with socket.create_connection(("127.0.0.1", port), timeout=60) as client:
                client.sendall(b"POST /predict HTTP/1.1\r\nContent-Length: 9\r\nHost: localhost\r\n")
                client.sendall(b"Expect: 100-continue\r\n\r\n")
                assert b"100 Continue" in client.recv(100)  # so it is waiting for the body
                server.send_signal(signal.SIGTERM)
                assert b"Traceback" not in server.communicate(timeout=60)[1]
        finally:
            server.kill()


def test_an_image_with_too_many_pixels_is_refused_before_it_is_decoded(monkeypatch):
    nx.save((nx.nn.Input((4, 4, 1)) >> nx.nn.Connected(1)).create(), "grey.npw")
    service = Service(nx.load("grey.npw", "reference"), "grey.npw")
    Image.new("L", (11, 10)).save("large.png")
    decodings = []
    monkeypatch.setattr(limits, "UPLOAD_PIXELS", 100)
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", lambda image: decodings.append(image))
    with pytest.raises(TooLargeError):
        service.predict(Body(Path("large.png").read_bytes()))
    assert not decodings


@pytest.fixture
def towns(netapix):
    """The service of a model whose answer depends on a category in Cyrillic."""
    tasks.table("towns.csv", {"town": ["Омск", "Тверь"] * 20, "size": range(40), "kind": ["a", "b"] * 20})
    config = "[config]\ntarget=kind\nnumbers=size\nlearning=adam\neta=0.1\nepochs=20\n[connected]\nactivation=softmax\n"
    netapix("train", write("net.npx", config), "towns.csv", "--device", "reference")
    return Service(nx.load("weights/best.npw", "reference"), "best.npw")


@pytest.mark.parametrize("charset", ["windows-1251", '"KOI8-R"', "utf-16"])
def test_a_body_is_read_in_the_charset_that_it_names(towns, charset):
    rows = [{"town": "Омск", "size": 1}, {"town": "Тверь", "size": 2}]
    texts = {
        "text/csv": "town,size\nОмск,1\nТверь,2",
        "application/json": json.dumps({"rows": rows}, ensure_ascii=False),
    }
    for media_type, text in texts.items():
        reply = towns.predict(Body(text.encode(charset.strip('"')), f"{media_type}; Charset={charset}"))
        assert [(row["label"], row.get("warnings")) for row in json.loads(reply.content)] == [("a", None), ("b", None)]


@pytest.mark.parametrize(
    ("encoding", "charset"),
    [("utf-8", "binary"), ("utf-8", "us-ascii"), ("utf-16", "utf-8"), ("utf-8-sig", "ISO-8859-1")],
)
def test_a_body_is_read_under_a_charset_that_cannot_be_meant(towns, encoding, charset):
    reply = towns.predict(Body("town,size\nТверь,2".encode(encoding), f"text/csv; charset={charset}"))
    assert [(row["label"], row.get("warnings")) for row in json.loads(reply.content)] == [("b", None)]


def test_a_reply_in_csv_keeps_each_warning_beside_its_answer(towns):
    def reply(*rows):
        body = Body("\n".join(["town,size", *rows]).encode(), "text/csv")
        return list(csv.DictReader(towns.predict(body, "csv").content.decode().splitlines()))

    (plain,) = reply("Омск,1")
    known, unseen = reply("Омск,1", "Köln,2")
    assert "warnings" not in plain and known["prediction"] == plain["prediction"]
    assert known["warnings"] == "" and "Köln" in unseen["warnings"]


def test_a_file_that_a_client_calls_utf_8_is_read_like_any_file(towns):
    content = "town,size\nKöln,2".encode("cp1252")
    reply = towns.predict(Body(content, "text/csv; charset=utf-8")).content
    assert reply == towns.predict(Body(content, "text/csv")).content and "Köln" in str(json.loads(reply))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (Body(b"town,size\n\xce,1", "text/csv; charset=euc-jp"), "cannot be read in the charset 'euc-jp'"),
        (Body(b"town,size\n\xce,1", "text/csv; charset=klingon"), "send UTF-8"),
        (Body(b'town,size\na,"1,234"', "text/csv"), "write it like 1234"),
        (Body(b"town,size\na,1", "application/x-www-form-urlencoded"), "CSV as text/csv"),
        (Body(b"PK", "text/csv", "book.xlsx"), "save this table as CSV"),
    ],
)
def test_a_refusal_names_a_remedy_that_a_client_has(towns, body, cause):
    with pytest.raises(DataError, match=cause) as refusal:
        towns.predict(body)
    assert "config" not in str(refusal.value) and "=" not in str(refusal.value)
