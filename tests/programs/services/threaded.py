"""An HTTP server with a thread for each connection. The arguments say what a request does.

threaded.py sleep SECONDS    it sleeps
threaded.py pool PORT SIZE   it asks a back end, through a pool of connections
threaded.py log              it logs to stderr
threaded.py charge HOST      it updates one row in PostgreSQL, through a pool of 16 connections
"""

import contextlib
import http.server
import importlib
import logging
import queue
import socket
import sys
import time
from typing import Any

MODE, *ARGUMENTS = sys.argv[1:]
logging.basicConfig()
pool: queue.Queue[Any] = queue.Queue()


def render_page() -> None:
    time.sleep(float(ARGUMENTS[0]))


def query_orders() -> None:
    link = pool.get()
    link.sendall(b"GET /orders HTTP/1.1\r\n\r\n")
    link.recv(4096)
    pool.put(link)


def audit() -> None:
    logging.getLogger("audit").warning("x" * 500)


def charge_account() -> None:
    link = pool.get()
    link.cursor().execute("update pgbench_branches set bbalance = bbalance - 1 where bid = 1")
    link.commit()
    pool.put(link)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, wbufsize = "HTTP/1.1", -1

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        {"sleep": render_page, "pool": query_orders, "log": audit, "charge": charge_account}[MODE]()
        self.send_response_only(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


if MODE == "pool":
    for _ in range(int(ARGUMENTS[1])):
        pool.put(socket.create_connection(("127.0.0.1", int(ARGUMENTS[0]))))
elif MODE == "charge":
    for _ in range(16):
        pool.put(importlib.import_module("psycopg2").connect(host=ARGUMENTS[0], user="postgres"))
server = Server(("127.0.0.1", 0), Handler)
print(f"port {server.server_port}\nready", flush=True)
server.serve_forever()
