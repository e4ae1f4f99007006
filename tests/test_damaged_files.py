"""A quick, seeded share of the fuzzing: a damaged file loads, or raises RlxError."""

import random
import re

import pytest

from tests.fuzz_targets import TARGETS, feed

pytestmark = pytest.mark.filterwarnings("ignore")

NUMBER = re.compile(rb"(?<=[ \[])-?\d[\d.e-]*")
ODD_NUMBERS = b"0", b"-1", b"1e308", b"1e-320", b"NaN", b"9" * 400, b"null", b"true", b"[]", b'"a"'
ODD_BYTES = b"\0" * 8, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\x80", b"\n", b""


def damaged(data, rng):
    start = rng.randrange(len(data))
    piece = rng.choice([*ODD_BYTES, rng.randbytes(1), rng.randbytes(4)])
    end = start + (len(piece) or rng.choice([1, 8, len(data)]))
    if (numbers := list(NUMBER.finditer(data))) and rng.random() < 0.6:
        (start, end), piece = rng.choice(numbers).span(), rng.choice(ODD_NUMBERS)
    return data[:start] + piece + data[end:]


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_files(tmp_path, name):
    target, rng = TARGETS[name](tmp_path), random.Random(0)
    for seed in target.seeds:
        assert target.load(seed) is not None
    for _ in range(300):
        feed(target, damaged(rng.choice(target.seeds), rng))
