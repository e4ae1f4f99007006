"""Finds the subcommand, runs it, and reports its failure."""

import importlib
import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from rlx_splat.cli.console import note
from rlx_splat.errors import RlxError

# A command's module, which has a function of the same name; and its line in --help, if that is not
# the docstring's.
_COMMANDS = {
    "demo": ("demo", "Render and fit the built-in scene."),
    "render": ("render", None),
    "fit": ("fit", "Fit a scene to photos."),
    "eval": ("evaluate", None),
    "view": ("view", None),
    "convert": ("convert", None),
    "info": ("info", None),
    "devices": ("devices", None),
    "parity": ("parity", "Check every device against the oracles."),
}


def make_app(wanted: str = "") -> typer.Typer:
    """With every command, or if `wanted` names one, with that alone, which loads faster."""
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(invoke_without_command=True)(_without_command)
    for name in [wanted] if wanted in _COMMANDS else _COMMANDS:
        module, summary = _COMMANDS[name]
        function = getattr(importlib.import_module(f"rlx_splat.cli.{module}"), module)
        app.command(name, short_help=summary)(function)
    return app


def _without_command(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Render, fit and convert Gaussian-splat scenes, on CUDA, Vulkan, Metal or the CPU."""
    if version:
        from importlib import metadata

        print(metadata.version("rlx-splat"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def execute(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit status. A user's mistake is one line on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may be in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        try:
            app = make_app(*arguments[:1])
            return app(arguments, prog_name="rlx-splat", standalone_mode=False) or 0
        except RlxError as error:
            return _fail(str(error), 1)
        except MemoryError:
            return _fail("not enough memory", 1)
        except OSError as error:
            return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
        except typer.TyperException as error:
            return _fail(error.format_message(), error.exit_code)
        finally:
            sys.stdout.flush()


def _fail(message: str, status: int) -> int:
    note(f"error: {' '.join(message.splitlines())}")
    return status
