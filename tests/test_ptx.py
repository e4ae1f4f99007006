"""The PTX that is kept for CUDA, and how it is launched."""

import os
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest

from rlx_splat.kernels import ptx
from rlx_splat.kernels.cuda_kernel import argument_packer
from rlx_splat.kernels.language import Floats, Static, ti

KEPT = ptx.Ptx(".entry first" * 100, [["first", 3, 32]], 16)

SCRIPT = """
import numpy as np, rlx_splat as rs
from rlx_splat.kernels.devices import use_device
g = rs.Graph()
x = g.input("x", ("n",))
g.set_outputs([g.exp(x)])
run = rs.Session("cuda").compile(g).run
for size in (5, 5, 100_000, *range(1, 150), 5):
    values = np.random.default_rng().random(size, np.float32)
    np.testing.assert_allclose(run({"x": values})[0], np.exp(values), rtol=1e-5)
with use_device("cuda") as device:
    print(*{each.launch.__qualname__ for each in device.launcher.compiled.values()})
"""


def test_a_damaged_file_is_not_read(tmp_path):
    path = tmp_path / "kept" / "a.gz"
    assert ptx.read_ptx(path) is None
    ptx.write_ptx(path, KEPT)
    assert ptx.read_ptx(path) == KEPT
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place])
        assert ptx.read_ptx(path) is None
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        assert ptx.read_ptx(path) in (None, KEPT)


def test_a_folder_that_cannot_be_made_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    ptx.write_ptx(tmp_path / "file" / "a.gz", KEPT)
    assert ptx.read_ptx(tmp_path / "file" / "a.gz") is None


def test_the_longest_unused_files_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(ptx, "_MOST_FILES", 4)
    for age, name in enumerate("abcd"):
        ptx.write_ptx(tmp_path / name, KEPT)
        os.utime(tmp_path / name, (age, age))
    ptx.read_ptx(tmp_path / "a")
    ptx.write_ptx(tmp_path / "e", KEPT)
    assert sorted(os.listdir(tmp_path)) == list("acde")


def test_other_threads_keep_their_working_directory(tmp_path):
    before, seen = Path.cwd(), []

    def look():
        seen.extend([Path.cwd(), Path(f"/proc/{os.getpid()}/cwd").resolve()])

    ran = ptx.run_inside(str(tmp_path), look)
    assert seen == ([tmp_path.resolve(), before] if ran else [])
    assert Path.cwd() == before


def test_arguments_are_laid_out_as_a_c_struct():
    pack = argument_packer([int, Static, Floats, float, ti.i64, ti.i32])
    array = SimpleNamespace(block=SimpleNamespace(handle=2**63))
    packed = pack((-7, "static", array, 0.5, -(2**40), 2**32 - 1), [array])
    assert packed == struct.pack("i12xQf4xqi4x", -7, 2**63, 0.5, -(2**40), -1)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_each_process_launches_the_kept_ptx(device, python, tmp_path):
    if not ptx.run_inside(str(tmp_path), lambda: None):
        pytest.skip("a thread cannot have its own working directory here")
    settings = {"TI_OFFLINE_CACHE_FILE_PATH": "cache", "RLX_SPLAT_ALWAYS_TRACE": ""}
    for _ in range(2):
        result = python("-c", SCRIPT, **settings)
        assert (result.returncode, result.stdout, result.stderr) == (0, "CudaKernel.launch\n", "")
    assert os.listdir(tmp_path) == ["cache"]
