"""The bank's directory service, on loopback. It tells which desk handles a topic, and logs what each ticket asked."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class Directory(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, topics: Sequence[str]) -> None:
        super().__init__(("127.0.0.1", 0), _Lookup)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.desks = {topic: 10 + (7 * place + 3) % 10 for place, topic in enumerate(topics)}
        self.first_topics: dict[str, str] = {}  # by ticket


class _Lookup(BaseHTTPRequestHandler):
    server: Directory

    def do_GET(self) -> None:
        query = dict(parse_qsl(urlsplit(self.path).query))
        self.server.first_topics.setdefault(query["ticket"], query["topic"])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"desk": self.server.desks[query["topic"]]}).encode())

    def log_message(self, format: str, *args: object) -> None:
        """A training makes thousands of lookups."""


@contextmanager
def serving(topics: Sequence[str]) -> Iterator[Directory]:
    with Directory(topics) as directory:
        threading.Thread(target=directory.serve_forever, daemon=True).start()
        try:
            yield directory
        finally:
            directory.shutdown()
