"""An HTTP proxy in front of the tests' S3 server: as slow as an object store, counting, and failing on request."""

import contextlib
import http.client
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.s3 import HOST

_PIECE = 256 << 10


class Request(NamedTuple):
    method: str
    path: str
    is_copy: bool
    has_crc: bool
    bytes_fetched: int = 0


class Proxy(ThreadingHTTPServer):
    """`fault(request)` may return 503, 500, "drop" (before any answer) or "cut" (halfway through the answer)."""

    request_queue_size = 128

    def __init__(self, endpoint, bytes_per_second=None, latency=0.0):
        super().__init__((HOST, 0), _Handler)
        self.upstream, self.bytes_per_second, self.latency = endpoint.removeprefix("http://"), bytes_per_second, latency
        self.endpoint = f"http://{HOST}:{self.server_port}"
        self.fault = lambda request: None
        self.requests, self.in_flight, self.most_in_flight = [], 0, 0
        self.lock = threading.Lock()

    def environment(self, direct):
        return direct | {"AWS_ENDPOINT_URL": self.endpoint, "AWS_ENDPOINT_URL_S3": self.endpoint}

    def forget(self):
        self.requests, self.most_in_flight = [], 0

    def bytes_fetched(self):
        return sum(request.bytes_fetched for request in self.requests)

    def handle_error(self, *_):
        """Clients hang up on requests that they no longer need."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        proxy = self.server
        with proxy.lock:
            proxy.in_flight += 1
            proxy.most_in_flight = max(proxy.most_in_flight, proxy.in_flight)
        try:
            has_crc = "x-amz-sdk-checksum-algorithm" in self.headers
            self._forward(proxy, Request(self.command, self.path, "x-amz-copy-source" in self.headers, has_crc))
        finally:
            with proxy.lock:
                proxy.in_flight -= 1

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward

    def log_message(self, *_):
        pass

    def _forward(self, proxy, request):
        time.sleep(proxy.latency)
        length = int(self.headers.get("Content-Length", 0))
        body = b"".join([self.rfile.read(min(_PIECE, length - start)) for start in self._paced(length)])
        with proxy.lock:
            fault = proxy.fault(request)
        if fault == "drop":
            return self._hang_up()
        if fault in (500, 503):
            code = "SlowDown" if fault == 503 else "InternalError"
            status, headers, answer = fault, {}, f"<Error><Code>{code}</Code><Message>-</Message></Error>".encode()
        else:
            status, headers, answer = self._ask_server(proxy, body)
        proxy.requests.append(request._replace(bytes_fetched=len(answer) * (self.command == "GET")))
        self.send_response_only(status)
        for name, value in {"Content-Length": len(answer), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        answer = memoryview(answer)[: len(answer) * (self.command != "HEAD") // (2 if fault == "cut" else 1)]
        for start in self._paced(len(answer)):
            self.wfile.write(answer[start : start + _PIECE])
        return self._hang_up() if fault == "cut" else None

    def _ask_server(self, proxy, body):
        with contextlib.closing(http.client.HTTPConnection(proxy.upstream)) as server:
            server.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            response = server.getresponse()
            headers = {name.title(): value for name, value in response.getheaders()}
            kept = {name: value for name, value in headers.items() if name not in ("Connection", "Transfer-Encoding")}
            return response.status, kept, response.read()

    def _paced(self, length):
        """The starts of the pieces, each once the connection's rate allows all of that piece."""
        began, rate = time.monotonic(), self.server.bytes_per_second
        for start in range(0, length, _PIECE):
            if rate:
                time.sleep(max(0.0, began + min(length, start + _PIECE) / rate - time.monotonic()))
            yield start

    def _hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def running_proxy(endpoint, **options):
    with Proxy(endpoint, **options) as proxy:
        threading.Thread(target=proxy.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
