"""`rlx-splat devices`."""

from rlx_splat.cli.console import print_table
from rlx_splat.kernels.devices import DEVICE_NAMES, probe_device, resolve_device


def devices() -> None:
    """List the devices, and which one auto takes."""
    auto = resolve_device("auto")
    rows = []
    for status in map(probe_device, DEVICE_NAMES):
        state = "available" if status.available else "absent"
        marks = [state, *["software"] * status.software, *["auto"] * (status.name == auto)]
        rows.append((status.name, ", ".join(marks), status.detail))
    print_table(rows)
