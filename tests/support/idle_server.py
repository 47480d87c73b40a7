"""A program that takes `vllm serve`'s arguments and only says that it is up.

It is for tests of when servers start and end. Each start adds its process id to a file.
"""

import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


def command(starts):
    return [sys.executable, "-I", __file__, str(starts)]


def started(starts):
    return [int(line) for line in starts.read_text().split()] if starts.exists() else []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"version": "0.35.0"}')

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()


if __name__ == "__main__":
    with Path(sys.argv[1]).open("a") as starts:
        print(os.getpid(), file=starts)
    port = int(sys.argv[sys.argv.index("--port") + 1])
    HTTPServer(("127.0.0.1", port), Handler).serve_forever()
