"""The examples in the README and docs/ run, their links lead somewhere, and the notebooks run.

A page's Python blocks share one namespace. `<!-- not run -->` on the line before skips a block.
"""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import typer

import rlx_splat as rs
from rlx_splat.cli.commands import make_app
from tests.conftest import ROOT
from tests.samples import random_scene

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QUICK_COMMANDS = ("render", "convert", "info", "devices")


def blocks(page, language):
    pattern = rf"(?<!<!-- not run -->\n)^```{language}\n(.*?)^```"
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def each_page(language):
    pages = [page for page in PAGES if not language or blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def examples_folder(tmp_path, monkeypatch):
    """Holds the `garden.ply` and `capture` that the examples name."""
    monkeypatch.chdir(tmp_path)
    scene, size, frames = random_scene(), rs.RenderParams(48, 32), []
    rs.save_scene(scene, "garden.ply")
    for number, camera in enumerate(rs.frame_scene(scene).orbit(9)):
        rs.write_image(f"capture/{number}.png", rs.render(scene, camera, size)[..., :3])
        pose = np.linalg.inv(camera.viewmat) @ np.diag([1, -1, -1, 1])
        frames.append({"file_path": f"{number}.png", "transform_matrix": pose.tolist()})
    lens = {"fl_x": camera.pinhole(48, 32)[0]}
    Path("capture/transforms.json").write_text(json.dumps(lens | {"frames": frames}))


@each_page("python")
def test_python_examples(page, examples_folder):
    namespace = {"__name__": "example"}
    for number, block in enumerate(blocks(page, "python"), 1):
        try:
            exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)
        except (ModuleNotFoundError, rs.RlxError) as error:
            if re.search(r"No module named '(torch|onnx)'|pip install", str(error)):
                pytest.skip(str(error))
            raise


@each_page("sh")
def test_commands(page, examples_folder, cli):
    """The quick ones run. For the others, the options must exist and take those values."""
    commands = typer.main.get_command(make_app()).commands
    for line in re.findall(r"(?:^|&& )rlx-splat (.*)", "".join(blocks(page, "sh")), re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        if name in QUICK_COMMANDS and ("garden.ply" in arguments or not arguments):
            result = cli(name, *arguments)
            assert result.returncode == 0, f"{line}: {result.stderr}"
        else:
            commands[name].make_context(name, arguments)


@each_page("")
def test_links(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks(path, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(path, as_version=4)
    client = nbclient.NotebookClient(notebook, timeout=600)
    client.execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
