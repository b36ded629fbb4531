"""Feeds one of our readers damaged files. Each must load, or get one of our errors, in little time and memory."""

import faulthandler
import logging
import random
import warnings
from collections import Counter
from pathlib import Path

import netapix as nx
from netapix import notices
from tests.stress.readers import READERS

SECONDS = 20
BYTES = 3 * 2**30
BY_NAME = {reader.__name__: reader for reader in READERS}
SEED_FILE = "seed.txt"  # tells which input it was, if the process dies


def cap_resources():
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))


def fuzz(name, seeds):
    """Count the inputs that loaded and those that were refused. Anything else raises, or ends the process."""
    outcomes = Counter()
    logging.getLogger("bs4").setLevel(logging.ERROR)  # it mentions each file that it cannot decode
    with notices.muted():
        trial = BY_NAME[name]()
        for seed in seeds:
            Path(SEED_FILE).write_text(str(seed))
            faulthandler.dump_traceback_later(SECONDS, exit=True)
            try:
                with warnings.catch_warnings(action="error", category=RuntimeWarning):
                    warnings.simplefilter("ignore", UserWarning)  # as our `DataWarning`, or Pillow's on metadata
                    trial(random.Random(seed))
                outcomes["loaded"] += 1
            except nx.NetapixError:
                outcomes["refused"] += 1
            except BaseException as error:
                error.add_note(f"{name} with seed {seed}")
                raise
            finally:
                faulthandler.cancel_dump_traceback_later()
    return dict(outcomes)
