"""Compiled kernels outlive the process that compiled them."""

import os
import shutil
from pathlib import Path

import pytest

import rlx_splat

SCRIPT = """
import rlx_splat as rs
g = rs.Graph("one")
g.set_outputs([g.exp(g.input("x", (3,)))])
kept = rs.Session("{}").compile(g).run({{"x": [1.0, 2.0, 3.0]}}, on_device=True)
assert abs(kept[0].numpy()[0] - 2.71828) < 1e-4
"""
NO_TRACING = """
from rlx_splat.kernels.tensor.kernel import Program
Program.trace = None
"""


def test_a_plain_script_fills_the_cache_for_the_next(device, python, tmp_path):
    settings = {"TI_OFFLINE_CACHE_FILE_PATH": str(tmp_path / "cache"), "RLX_SPLAT_ALWAYS_TRACE": ""}
    for before in ("", NO_TRACING):
        result = python("-c", before + SCRIPT.format(device), **settings)
        assert (result.returncode, result.stderr) == (0, "")


def test_a_cache_that_cannot_be_made_is_no_error(device, python, tmp_path):
    (tmp_path / "file").touch()
    script = SCRIPT.format(device) + SCRIPT.format("cpu")
    result = python("-c", script, TI_OFFLINE_CACHE_FILE_PATH="file/cache", TMPDIR=str(tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
    assert os.listdir(tmp_path) == ["file"]


PROBE = """
from rlx_splat.kernels import probe_parts
from rlx_splat.kernels.language import Ints, Nothing, Static, ti

@ti.kernel
def probe(out: Ints, given: int, scale: Static) -> Nothing:
    ti.static_print("traced")
    for i in range(1):
        out[i] = probe_parts.shifted(given * scale)
"""
PARTS = """
from rlx_splat.kernels.language import ti

SHIFT = 100

@ti.func
def shifted(x):
    return x + SHIFT
"""
RUN = """
import pathlib, numpy as np
from rlx_splat.kernels import probe, probe_parts
from rlx_splat.kernels.devices import use_device
{before}
with use_device("{device}") as device:
    out = device.empty((1,), np.int32)
    device.launch(probe.probe, out, 7, {scale})
    print(out.numpy()[0])
"""


@pytest.fixture
def probe(python, tmp_path):
    """Runs a kernel of its own in a copy of the package, and returns the words that it prints."""
    package = tmp_path / "rlx_splat"
    shutil.copytree(Path(rlx_splat.__file__).parent, package)
    (package / "kernels/probe.py").write_text(PROBE)
    (package / "kernels/probe_parts.py").write_text(PARTS)

    def run(device="cpu", scale=2, before=""):
        script = RUN.format(device=device, scale=scale, before=before)
        result = python(
            "-Bc",
            f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{script}",
            TI_OFFLINE_CACHE_FILE_PATH=str(run.cache),
            RLX_SPLAT_ALWAYS_TRACE="",
        )
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.split()

    run.cache, run.parts = tmp_path / "cache", package / "kernels/probe_parts.py"
    return run


def test_a_cached_kernel_is_not_traced_again(device, probe):
    assert probe(device) == ["traced", "114"]
    assert probe(device) == ["114"]


def test_no_change_gets_a_stale_kernel(probe):
    assert probe() == ["traced", "114"]
    assert probe(scale=3) == ["traced", "121"]
    assert probe(before="probe_parts.SHIFT = 200") == ["traced", "214"]
    probe.parts.write_text(PARTS.replace("x + SHIFT", "x - SHIFT"))
    assert probe() == ["traced", "-86"]


def test_an_edit_under_a_running_process_is_not_filed_as_the_old_source(probe):
    edited = PARTS.replace("x + SHIFT", "x - SHIFT")
    probe(before=f"pathlib.Path(probe_parts.__file__).write_text({edited!r})")
    probe.parts.write_text(PARTS)
    assert probe() == ["traced", "114"]


def test_a_damaged_cache_is_not_used(probe):
    probe()
    for path in probe.cache.glob("*.tic"):
        path.write_bytes(path.read_bytes().replace(b"100", b"101"))
    assert probe() == ["traced", "114"]


def test_the_lock_of_a_killed_process_does_not_block_the_cache_for_ever(probe):
    probe.cache.mkdir()
    (probe.cache / "ticache.lock").touch()
    os.utime(probe.cache / "ticache.lock", (0, 0))
    probe()
    assert probe() == ["114"]
