"""`tex serve`."""

from __future__ import annotations

import ipaddress
import socket
from argparse import Namespace
from contextlib import closing, suppress

from tex.base.extras import need
from tex.cli.console import Console
from tex.cli.server.limits import ServerLimits
from tex.cli.server.service import Service
from tex.cli.settings import Settings
from tex.errors import ArgumentError

_MOST_CONNECTIONS = 900  # within the usual limit on open files


def serve(flags: Namespace, console: Console) -> None:
    uvicorn, _ = (need(module, "serve", "the server") for module in ("uvicorn", "fastapi"))
    from tex.cli.server.app import make_app  # which imports FastAPI, so only now that it is known to be there

    settings, limits = Settings(flags), ServerLimits() if flags.timeout is None else ServerLimits(seconds=flags.timeout)
    if not 0 < limits.seconds < 1e6:
        raise ArgumentError(
            f"the timeout must be a positive number of seconds, not {limits.seconds}",
            fix="give seconds, as in --timeout 8",
        )
    service = Service(settings.backend.name, settings.strategy, limits)
    options = uvicorn.Config(
        make_app(service),
        http="h11",  # which joins the folded lines of a header, where httptools refuses them
        ws="none",
        h11_max_incomplete_event_size=2 * limits.request_bytes,  # so that a little too much gets a readable reply
        limit_concurrency=_MOST_CONNECTIONS,
        timeout_graceful_shutdown=2,
        log_level="error",
    )
    with closing(service), _bound(flags.host, settings.port) as listener:
        host, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(host).is_loopback:
            console.note("warning: there is no authentication, so whoever reaches this port can tune and commit")
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        text = f"Serving {service.backend} at {url}, and its API at {url}/docs"
        console.result(text, {"url": url, "backend": service.backend})
        with suppress(KeyboardInterrupt):
            uvicorn.Server(options).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """Open a socket that queues connections at once, so that the address can be announced before uvicorn starts."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_MOST_CONNECTIONS)
    except (OSError, TypeError) as error:
        fix = "choose another with --port or HTTP_PORT, or with --host"
        raise ArgumentError(f"cannot listen on {host}:{port}", why=str(error), fix=fix) from None
