"""/metrics, /healthz and /readyz, served from a thread of their own."""

import socket
import threading
from collections.abc import Callable, Iterable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Protocol

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric

from stream_bandit.errors import StreamBanditError


class Watched(Protocol):
    def collect(self) -> Iterable[Metric]: ...

    def why_not_alive(self) -> str | None: ...

    def why_not_ready(self) -> str | None: ...


class Endpoints(ThreadingHTTPServer):
    def __init__(self, host: str, port: int, watched: Watched) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(watched)
        ProcessCollector(registry=self.registry)
        self.probes: dict[str, Callable[[], str | None]] = {
            "/healthz": watched.why_not_alive,
            "/readyz": watched.why_not_ready,
        }
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise StreamBanditError(
                f"Cannot listen on {host}:{port}: {error.strerror}. Change --metrics-port or --metrics-host."
            ) from None
        threading.Thread(target=self.serve_forever, args=(0.1,), name="endpoints", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Endpoints
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self._answer(HTTPStatus.OK, generate_latest(self.server.registry), CONTENT_TYPE_LATEST)
        elif probe := self.server.probes.get(path):
            trouble = probe()
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE if trouble else HTTPStatus.OK, f"{trouble or 'ok'}\n".encode())
        else:
            self._answer(HTTPStatus.NOT_FOUND, b"Try /metrics, /healthz or /readyz.\n")

    def _answer(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """A probe every few seconds is not news."""
