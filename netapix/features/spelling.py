"""The same class or category, as another program spells it."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence


def _essence(name: str) -> str:
    with contextlib.suppress(ValueError):
        return f"{float(name) + 0.0:.12g}"
    return name.casefold()


def respelled(unknown: Iterable[str], known: Sequence[str]) -> dict[str, str]:
    """Spreadsheets drop leading zeros, as version 1 did, and write True as TRUE. Only a clear match counts."""
    counts, by_essence = Counter(map(_essence, known)), {_essence(name): name for name in known}
    return {name: by_essence[_essence(name)] for name in unknown if counts[_essence(name)] == 1}
