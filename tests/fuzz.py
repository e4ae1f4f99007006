"""Fuzz the file readers: `python -m tests.fuzz FORMAT [SECONDS]`. It needs atheris.

Every input must load or raise RlxError, within a time and a memory limit. An input that does
neither is saved in the current folder.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["rlx_splat"]):
    from tests.fuzz_targets import TARGETS, feed

_LIMITS = "-timeout=10", "-rss_limit_mb=2048", "-malloc_limit_mb=1024", "-max_len=16384"


def main(name, seconds=60):
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as corpus:
        target = TARGETS[name](Path(work))
        for number, seed in enumerate(target.seeds):
            Path(corpus, str(number)).write_bytes(seed)
        options = [sys.argv[0], corpus, f"-max_total_time={seconds}", *_LIMITS]
        atheris.Setup(options, lambda data: feed(target, data))
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
