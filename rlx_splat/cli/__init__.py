"""The `rlx-splat` command. Each subcommand has a module, and imports what is slow when it runs."""

import atexit
import gc
import sys
from collections.abc import Sequence

from rlx_splat.kernels.cuda_driver import wake_in_background

_ON_A_DEVICE = ("demo", "render", "fit", "eval", "view", "devices")
_NOT_FOR_CUDA = ("cpu", "vulkan", "metal", "-h", "--help")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. By default it is this process's own."""
    if arguments is None:
        arguments = sys.argv[1:]
        _tune_process(arguments)
    from rlx_splat.cli.commands import execute

    return execute(arguments)


def _tune_process(arguments: Sequence[str]) -> None:
    atexit.register(gc.freeze)  # which spares the last collection
    # This is before the arguments are parsed, and a wrong guess costs only a little time.
    on_a_device = bool(arguments) and arguments[0] in _ON_A_DEVICE
    if on_a_device and not any(each.endswith(_NOT_FOR_CUDA) for each in arguments):
        wake_in_background()
