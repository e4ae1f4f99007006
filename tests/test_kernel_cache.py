"""Compiled kernels outlive the process that compiled them."""

SCRIPT = """
import rlx_splat as rs
g = rs.Graph("one")
g.set_outputs([g.exp(g.input("x", (3,)))])
kept = rs.Session("{}").compile(g).run({{"x": [1.0, 2.0, 3.0]}}, on_device=True)
"""


def test_a_plain_script_fills_the_cache(device, python, tmp_path):
    result = python("-c", SCRIPT.format(device), TI_OFFLINE_CACHE_FILE_PATH=str(tmp_path / "cache"))
    assert (result.returncode, result.stderr) == (0, "")
    assert list((tmp_path / "cache").glob("*.tic"))
