"""What a fit writes, and going on after it was stopped."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat.fit import training
from rlx_splat.fit.checkpoint import read_checkpoint
from rlx_splat.fit.recipe import PRESETS
from rlx_splat.kernels.memory import HOST_MEMORY
from tests.ball import small_photos, write_capture

QUICK = {"steps": 100, "max_splats": 1000, "device": "cpu"}
OPTIONS = "--steps", 100, "--max-splats", 1000, "--device", "cpu"


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return write_capture(tmp_path_factory.mktemp("capture"), small_photos())


@pytest.fixture(scope="module")
def finished(capture, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    rs.fit_scene(capture, folder, **QUICK)
    return folder


def stop_at(step, action):
    def on_progress(progress):
        if progress.step == step:
            action()

    return on_progress


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def report_every_step(monkeypatch):
    monkeypatch.setattr(training, "_REPORT_SECONDS", 0)


@pytest.fixture
def stopped(capture, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        rs.fit_scene(capture, tmp_path / "out", **QUICK, on_progress=stop_at(47, interrupt))
    return tmp_path / "out"


def same_scene(folder, other):
    return (folder / "scene.ply").read_bytes() == (other / "scene.ply").read_bytes()


def test_fit_and_eval_commands(cli, capture, tmp_path):
    done = cli("fit", capture, "-o", "out", *OPTIONS)
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert done.returncode == 0
    assert f"PSNR {metrics['psnr']:.2f} dB" in done.stdout
    assert "loss" in done.stderr and "splats" in done.stderr
    assert {"psnr", "ssim", "splats", "steps"} < metrics.keys()
    assert 0 < metrics["fit_seconds"] < metrics["total_seconds"]
    assert sorted(os.listdir("out")) == ["heldout", "loss.png", "metrics.json", "scene.ply"]
    pair = iio.imread("out/heldout/001_08.png")
    np.testing.assert_array_equal(pair[:, 48:], iio.imread(capture / "08.png"))
    assert iio.imread("out/loss.png").std() > 5

    scores = json.loads(cli("eval", "out/scene.ply", capture, "-d", "cpu", "--json").stdout)
    assert scores["psnr"] == pytest.approx(metrics["psnr"], abs=0.01)
    table = cli("eval", "out/scene.ply", capture, "-d", "cpu", "--holdout", 0, "-o", "all").stdout
    assert len(table.splitlines()) == 18
    assert len(os.listdir("all")) == 16


def test_an_earlier_result_is_replaced_only_when_asked(cli, capture, finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "out")
    (folder / "heldout/notes.png").write_text("mine")
    refused = cli("fit", capture, "-o", folder, *OPTIONS, "--seed", 1)
    assert refused.returncode == 1 and "--overwrite" in refused.stderr
    assert cli("fit", capture, "-o", folder, "--resume").returncode == 0
    assert same_scene(folder, finished)
    assert (
        cli("fit", capture, "-o", folder, *OPTIONS, "--holdout", 16, "--overwrite").returncode == 0
    )
    assert not same_scene(folder, finished)
    assert sorted(os.listdir(folder / "heldout")) == ["000_00.png", "notes.png"]


def test_a_resumed_fit_equals_an_unbroken_one(capture, stopped, finished):
    assert read_checkpoint(stopped / "checkpoint.rlx")[1].step == 47
    steps = []
    rs.fit_scene(capture, stopped, device="cpu", resume=True, on_progress=steps.append)
    assert min(progress.step for progress in steps if progress.step) == 48
    assert same_scene(stopped, finished)


def test_a_fit_keeps_its_steps_if_the_preset_changes(capture, tmp_path, monkeypatch):
    options = {"device": "cpu", "max_splats": 100, "resume": True}
    monkeypatch.setitem(PRESETS, "default", replace(PRESETS["default"], steps=200))
    with pytest.raises(KeyboardInterrupt):
        rs.fit_scene(capture, tmp_path, **options, on_progress=stop_at(90, interrupt))
    monkeypatch.setitem(PRESETS, "default", replace(PRESETS["default"], steps=400))
    assert rs.fit_scene(capture, tmp_path, **options).metrics["steps"] == 100


def test_an_unfinished_fit_is_protected(capture, stopped, tmp_path):
    before = (stopped / "checkpoint.rlx").read_bytes()
    with pytest.raises(rs.RlxError, match="--resume"):
        rs.fit_scene(capture, stopped, **QUICK)
    with pytest.raises(rs.RlxError, match="started with steps 100"):
        rs.fit_scene(capture, stopped, steps=200, resume=True)
    with pytest.raises(rs.RlxError, match="other photos"):
        rs.fit_scene(write_capture(tmp_path / "other", small_photos()[1:]), stopped, resume=True)
    assert (stopped / "checkpoint.rlx").read_bytes() == before


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_resuming_after_a_signal(capture, finished, tmp_path, name):
    program = (
        "import sys; from rlx_splat.cli import fit_display, main;"
        "from rlx_splat.fit import training;"
        "training._REPORT_SECONDS = fit_display._LINE_SECONDS = 0;"
        "sys.exit(main())"
    )
    command = [sys.executable, "-c", program, "fit", capture, "-o", tmp_path, *map(str, OPTIONS)]
    command += ["--checkpoint-seconds", "0"]
    root = Path(__file__).parents[1]
    with subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE, text=True) as child:
        next(line for line in child.stderr if line.startswith("training  10/"))
        child.send_signal(getattr(signal, name))
        said = child.stderr.read()
    assert child.returncode != 0
    assert ("--resume" in said) == (name == "SIGTERM") and "Traceback" not in said
    assert read_checkpoint(tmp_path / "checkpoint.rlx")[1].step >= 9
    result = rs.fit_scene(capture, tmp_path, device="cpu", resume=True)
    expected = json.loads((finished / "metrics.json").read_text())["psnr"]
    assert result.metrics["psnr"] == pytest.approx(expected, abs=0.2)
    assert sorted(os.listdir(tmp_path)) == sorted(os.listdir(finished))


def test_running_out_of_memory_keeps_the_checkpoint(capture, tmp_path):
    def refuse(size):
        raise MemoryError

    def exhaust():
        HOST_MEMORY.trim()
        patch.setattr(HOST_MEMORY, "allocate", refuse)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(rs.RlxError, match="--max-splats"):
        rs.fit_scene(capture, tmp_path, **QUICK, on_progress=stop_at(50, exhaust))
    assert read_checkpoint(tmp_path / "checkpoint.rlx")[1].step == 50
    result = rs.fit_scene(capture, tmp_path, device="cpu", resume=True, max_splats=500)
    assert len(result.scene) <= 500
    assert result.metrics["psnr"] > 22


def test_a_full_disk_leaves_the_previous_checkpoint(capture, stopped, finished):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = (stopped / "checkpoint.rlx").read_bytes()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(rs.RlxError, match="No space"):
        patch.setattr(os, "fsync", full)
        rs.fit_scene(capture, stopped, device="cpu", resume=True)
    assert os.listdir(stopped) == ["checkpoint.rlx"]
    assert (stopped / "checkpoint.rlx").read_bytes() == before
    rs.fit_scene(capture, stopped, device="cpu", resume=True)
    assert same_scene(stopped, finished)


def test_an_output_that_cannot_be_written_is_found_before_training(capture, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(rs.RlxError, match="cannot write"):
        rs.fit_scene(capture, tmp_path / "file", **QUICK, on_progress=stop_at(1, interrupt))


def test_damaged_checkpoints(stopped):
    path = stopped / "checkpoint.rlx"
    whole = path.read_bytes()

    def resealed(old, new):
        body = whole[:-4].replace(old, new, 1)
        return body + zlib.crc32(body).to_bytes(4, "little")

    for data, message in [
        (b"", "not an rlx-splat checkpoint"),
        (whole[:60], "not valid JSON"),
        (whole[:-9], "should follow"),
        (whole[:-99] + b"?" + whole[-98:], "checksum"),
        (resealed(b'"version": 1', b'"version": 7'), "version 7"),
        (resealed(b'"splats": ', b'"splats": 99999'), "should follow"),
        (resealed(b'"step": ', b'"step": -'), "step must be"),
        (resealed(b'"state": ', b'"state": 3, "x": '), "damaged"),
    ]:
        path.write_bytes(data)
        with pytest.raises(rs.RlxError, match=rf"checkpoint\.rlx.*{message}"):
            read_checkpoint(path)


def test_watching_a_fit(cli, capture, finished, tmp_path, monkeypatch):
    pytest.importorskip("viser")
    from rlx_splat.viewer import Viewer

    shown, show = [], Viewer.show
    monkeypatch.setattr(Viewer, "wants_scene", lambda self: len(shown) < 3)
    monkeypatch.setattr(Viewer, "show", lambda self, *args: (shown.append(args), show(self, *args)))
    done = cli("fit", capture, "-o", "out", *OPTIONS, "--view", "--port", 0)
    assert "watch at http://127.0.0.1:" in done.stderr
    assert [status for _, status, _ in shown] == [f"step {n} of 100" for n in (1, 2, 3)]
    assert not np.array_equal(*(scene.colors.numpy() for scene, _, _ in shown[:2]))
    assert same_scene(tmp_path / "out", finished)


def test_the_demo_fit(tmp_path, monkeypatch):
    from rlx_splat.cli import demo_fit
    from rlx_splat.scenes import make_case

    monkeypatch.setattr(demo_fit, "_STEPS", 100)
    monkeypatch.setattr(demo_fit, "_PHOTO", rs.RenderParams(64, 48))
    demo_fit.fit_demo(make_case("demo"), tmp_path, "cpu")
    before, after, photo = np.split(iio.imread(tmp_path / "fit.png") / 255, 3, axis=1)
    assert abs(after - photo).mean() < abs(before - photo).mean() / 2
    views = rs.load_capture(tmp_path / "capture").split()[1]
    assert rs.evaluate(rs.load_scene(tmp_path / "fitted.ply"), views, "cpu").psnr > 24
