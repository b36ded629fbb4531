import threading

import pytest

from netapix import streams


@pytest.mark.parametrize("quick", [True, False])
def test_results_keep_their_order_and_little_is_read_ahead(monkeypatch, quick):
    monkeypatch.setattr(streams, "MIN_SECONDS_FOR_THREADS", 60 if quick else -1)
    monkeypatch.setattr(streams, "usable_cores", lambda: 3)
    threads, started = set(), []

    def double(item):
        threads.add(threading.get_ident()), started.append(item)
        return 2 * item

    for index, result in enumerate(streams.parallel_map(double, range(2000), 2000, "Doubling")):
        assert result == 2 * index and len(started) < index + 100
    assert index == 1999 and (len(threads) == 1) == quick
