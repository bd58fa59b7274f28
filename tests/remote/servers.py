# SPDX-License-Identifier: GPL-2.0
"""An HTTP server for a directory, or a proxy for a port, that a test can make misbehave."""

import http.client
import itertools
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


@dataclass
class Reply:
    status: int
    headers: dict = field(default_factory=dict)  # in lower case
    body: bytes = b""
    cut: int | None = None  # the connection is dropped after this many bytes of the body
    chunked: bool = False


@dataclass
class Request:
    number: int
    target: str
    headers: dict  # in lower case
    connection: int

    @property
    def start(self):
        return int(re.search(r"\d+", self.headers.get("range", "0"))[0])


def redirect(location):
    return Reply(302, {"location": location})


def from_directory(root, request):
    path = root / unquote(request.target.partition("?")[0]).lstrip("/")
    if not path.is_file():
        return Reply(404, body=b"<html>no</html>")
    size = path.stat().st_size
    headers = {"etag": f'"{path.stat().st_ino}-{path.stat().st_mtime_ns}"'}
    if request.headers.get("if-match", headers["etag"]) != headers["etag"]:
        return Reply(412)
    if "range" not in request.headers:
        return Reply(200, headers, path.read_bytes())
    if request.start >= size:
        return Reply(416)
    last = min(int(request.headers["range"].partition("-")[2] or size), size - 1)
    headers["content-range"] = f"bytes {request.start}-{last}/{size}"
    with path.open("rb") as file:
        file.seek(request.start)
        return Reply(206, headers, file.read(last + 1 - request.start))


def from_port(port, request):
    """Keeps the Host header, which is signed."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("GET", request.target, headers=request.headers)
    with connection.getresponse() as reply:
        headers = {name.lower(): value for name, value in reply.getheaders()}
        for name in "content-length", "transfer-encoding":
            headers.pop(name, None)
        result = Reply(reply.status, headers, reply.read())
    connection.close()
    return result


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(next(server.numbers), self.path, headers, self.client_address[1])
        server.requests.append(request)
        reply = server.answer(request)
        self.send_response(reply.status)
        for name, value in reply.headers.items():
            self.send_header(name, value)
        body = reply.body
        if reply.chunked:
            self.send_header("transfer-encoding", "chunked")
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        else:
            self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body[: reply.cut])
        server.sent.append(len(body[: reply.cut]))
        self.close_connection = reply.cut is not None

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """Tests replace `answer`, and call `honest` from it."""

    request_queue_size = 128

    def __init__(self, origin, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.origin, self.answer = origin, self.honest
        self.numbers, self.requests, self.sent = itertools.count(), [], []
        self.ended = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def honest(self, request):
        return (from_port if isinstance(self.origin, int) else from_directory)(self.origin, request)

    def without_ranges(self, request):
        request.headers.pop("range", None)
        return self.honest(request)

    def stall(self, request):
        self.ended.wait()
        return Reply(500)

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def __exit__(self, *_):
        self.ended.set()
        self.shutdown()
        self.server_close()
