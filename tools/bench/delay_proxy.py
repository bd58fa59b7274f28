# SPDX-License-Identifier: MIT
"""delay_proxy.py PORT SECONDS: forwards to a port on loopback, and delays each request.

It prints its own port, and runs until its standard input ends. A request without a body arrives in
one piece, so nothing is parsed. Replies are spliced, so that the proxy is not what is measured.
"""

import contextlib
import fcntl
import os
import socket
import sys
import threading
import time

PIPE_BYTES = 1 << 20


def forward_replies(server: socket.socket, client: socket.socket) -> None:
    out, into = os.pipe()
    with contextlib.suppress(OSError):
        fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    with contextlib.suppress(OSError):
        while left := os.splice(server.fileno(), into, PIPE_BYTES):
            while left:
                left -= os.splice(out, client.fileno(), left)
        client.shutdown(socket.SHUT_RDWR)
    os.close(out)
    os.close(into)


def forward(client: socket.socket, port: int, delay: float) -> None:
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = threading.Thread(target=forward_replies, args=(server, client), daemon=True)
        replies.start()
        with contextlib.suppress(OSError):
            while request := client.recv(1 << 16):
                time.sleep(delay)
                server.sendall(request)
        with contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)
        replies.join()


def accept(listener: socket.socket, port: int, delay: float) -> None:
    while True:
        client = listener.accept()[0]
        threading.Thread(target=forward, args=(client, port, delay), daemon=True).start()


def main() -> None:
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    arguments = listener, int(sys.argv[1]), float(sys.argv[2])
    threading.Thread(target=accept, args=arguments, daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
