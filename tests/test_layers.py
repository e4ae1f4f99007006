"""Imports run one way, and each heavy library stays in its own corner."""

import ast
import tomllib

import pytest

from tests.conftest import ROOT

# A part may import from those in earlier rows.
LAYERS = [
    "cores errors",
    "checks symbolic",
    "camera params",
    "viewpoint",
    "scene",
    "capture meta",
    "reference",
    "io ir kernels",
    "framing runtime",
    "nn onnx rendering scenes",
    "channels parity op_parity torch",
    "fit viewer",
    "cli _public",
]
LEVEL = {part: level for level, row in enumerate(LAYERS) for part in row.split()}
ONLY_IN = {
    "taichi": "kernels.language",
    "torch": "torch",
    "onnx": "onnx",
    "viser": "viewer",
    "pycolmap": "fit",
    "typer": "cli",
}


def source_files():
    files = [path for path in (ROOT / "rlx_splat").glob("*.py") if not path.stem.startswith("__")]
    for folder in (ROOT / "rlx_splat").iterdir():
        files += (ROOT / folder.name if folder.is_symlink() else folder).rglob("*.py")
    return files


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("rlx_splat.")


def imported_by(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return {tuple(name.split(".")) for name in names}


IMPORTS = {module_name(path): imported_by(path) for path in source_files()}


def test_imports_run_one_way():
    faults = []
    for module, names in IMPORTS.items():
        part = module.split(".")[0]
        assert part in LEVEL, f"give {part} a place in LAYERS"
        others = {name[1] for name in names if name[0] == "rlx_splat" and len(name) > 1} - {part}
        faults += [(module, other) for other in others if LEVEL.get(other, 99) >= LEVEL[part]]
    assert not faults


def test_kernels_share_nothing_with_the_oracles():
    used = {
        name[:2] for module in IMPORTS if module.startswith("kernels.") for name in IMPORTS[module]
    }
    assert ("rlx_splat", "reference") not in used


@pytest.mark.parametrize("library", ONLY_IN)
def test_libraries_stay_in_their_corner(library):
    users = [module for module, names in IMPORTS.items() if library in {name[0] for name in names}]
    assert not [module for module in users if not module.startswith(ONLY_IN[library])]


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {f"rlx_splat.{module}".rpartition(".")[0] for module in IMPORTS}
    assert found == set(listed)


def test_no_source_file_is_over_500_lines():
    assert not [path for path in source_files() if path.read_bytes().count(b"\n") > 500]
