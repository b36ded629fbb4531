"""The first promise: whatever a release made public still works the same way."""

import json

import pytest

from tests.support.networks import ROOT
from tests.surface import breaches, surface

RECORDS = sorted(ROOT.glob("tests/fixtures/*/surface.json"))


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.parent.name)
def test_nothing_released_is_lost_or_changed(record):
    assert list(breaches(json.loads(record.read_text()), surface())) == []


@pytest.mark.parametrize(
    ("part", "name", "change"),
    [
        ("python", "nx.load", lambda promises: None),
        ("python", "nx.load", lambda promises: ["file", *promises[1:]]),
        ("python", "nx.load", lambda promises: ["path", "device='gpu'"]),
        ("python", "nx.load", lambda promises: ["path", "strict=False", "device='cpu'"]),
        ("python", "nx.load", lambda promises: ["path", "device:='cpu'"]),
        ("python", "nx.load", lambda promises: [*promises, "strict:"]),
        ("commands", "netapix train --resume", lambda promises: None),
        ("commands", "netapix train", lambda promises: ["needs --out"]),
        ("config", "[config] batch", lambda promises: ["default 64", *promises[1:]]),
        ("config", "[config] learning", lambda promises: [fact for fact in promises if "rmsprop" not in fact]),
    ],
)
def test_a_breach_is_found(part, name, change):
    current = surface()
    current[part][name] = change(current[part][name])
    (breach,) = breaches(json.loads(RECORDS[0].read_text()), current)
    assert breach.startswith(name)
