"""The `rlx-splat` command. Each subcommand has a module, and imports what is slow when it runs."""

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from rlx_splat.cli import convert, demo, devices, evaluate, fit, info, parity, render, view
from rlx_splat.cli.console import note
from rlx_splat.errors import RlxError

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(short_help="Render and fit the built-in scene.")(demo.demo)
app.command()(render.render)
app.command(short_help="Fit a scene to photos.")(fit.fit)
app.command("eval")(evaluate.evaluate)
app.command()(view.view)
app.command()(convert.convert)
app.command()(info.info)
app.command()(devices.devices)
app.command(short_help="Check every device against the oracles.")(parity.parity)


@app.callback(invoke_without_command=True)
def _without_command(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Render, fit and convert Gaussian-splat scenes, on CUDA, Vulkan, Metal or the CPU."""
    if version:
        import importlib.metadata

        print(importlib.metadata.version("rlx-splat"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. A user's mistake is one line on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may be in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        try:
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
