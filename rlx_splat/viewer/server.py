"""viser's server, made quiet and private: its defaults suit demos that are meant to be shared."""

import asyncio
import contextlib
import io
import ipaddress
import socket
from typing import Any
from urllib.parse import urlsplit

from rlx_splat.checks import check_integer
from rlx_splat.errors import RlxError

_POLICY_VIOLATION = 1008  # a WebSocket closing code


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


def start_server(host: str, port: int) -> Any:
    """Listen on `port`, or on the next one that is free."""
    check_integer("port", port, 0, 65535)
    try:
        import viser
    except ImportError:
        raise RlxError("the viewer needs the viewer extra: pip install 'viser~=1.1.1'") from None

    class PrivateServer(viser.ViserServer):
        def request_share_url(self, verbose: bool = True) -> None:
            """Any client may ask viser to publish the page through a relay. Decline."""

    _check_address(host)
    with contextlib.redirect_stdout(io.StringIO()):
        server = PrivateServer(host, port, "rlx-splat", verbose=False)
    server.gui.configure_theme(
        dark_mode=True, show_logo=False, show_share_button=False, control_width="small"
    )
    server.scene.configure_environment_map(None)
    return server


def stop_server(server: Any) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        server.stop()


def address_of(server: Any) -> str:
    host = server.get_host()
    shown = "localhost" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    return f"http://{shown}:{server.get_port()}"


def admit(server: Any, client_id: int) -> bool:
    """Whether a client is the viewer's own page. Any other is disconnected.

    A browser lets every site that it has open connect to a local WebSocket.
    """
    connection = server._websock_server._live_connections.get(client_id)
    if connection is None:
        return False
    headers = connection.request.headers
    origin = urlsplit(headers.get("Origin", ""))
    own_page = origin.netloc == headers.get("Host")
    if own_page and (is_loopback(origin.hostname) or not is_loopback(server.get_host())):
        return True
    closing = connection.close(_POLICY_VIOLATION, "open the address that the viewer printed")
    asyncio.run_coroutine_threadsafe(closing, server.get_event_loop())
    return False


def _check_address(host: str) -> None:
    """viser waits for ever on an address that it cannot listen on."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        if not host:
            raise ValueError("it is empty")
        socket.create_server((host, 0), family=family).close()
    except (OSError, TypeError, ValueError) as error:
        raise RlxError(f"cannot listen on {host!r}: {error}") from None
