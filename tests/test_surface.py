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
        ("python", "nx.load", lambda facts: None),
        ("python", "nx.load", lambda facts: ["file", *facts[1:]]),
        ("python", "nx.load", lambda facts: ["path", "device='gpu'"]),
        ("python", "nx.load", lambda facts: ["path", "strict=False", "device='cpu'"]),
        ("python", "nx.load", lambda facts: ["path", "device:='cpu'"]),
        ("python", "nx.load", lambda facts: [*facts, "strict:"]),
        ("commands", "netapix train --resume", lambda facts: None),
        ("commands", "netapix train", lambda facts: ["needs --out"]),
        ("config", "[config] batch", lambda facts: ["default 64", *facts[1:]]),
        ("config", "[config] learning", lambda facts: [fact for fact in facts if "rmsprop" not in fact]),
    ],
)
def test_a_breach_is_found(part, name, change):
    current = surface()
    current[part][name] = change(current[part][name])
    (breach,) = breaches(json.loads(RECORDS[0].read_text()), current)
    assert breach.startswith(name)
