"""A folder as a read-only S3 bucket on loopback, which answers each request after a delay and counts them.

moto reads a whole object for each range of it, which would be most of what was measured.
"""

import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

BUCKET = "bucket"


def entry_of(path, prefix):
    key = escape(prefix + path.name)
    if path.is_dir():
        return f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>"
    modified = "<LastModified>2020-01-01T00:00:00Z</LastModified>"
    return f"<Contents><Key>{key}</Key><Size>{path.stat().st_size}</Size>{modified}</Contents>"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        self.server.requests.append(self.headers.get("Authorization", "").partition("Credential=")[2].partition("/")[0])
        time.sleep(self.server.delay)
        url = urlsplit(self.path)
        key = unquote(url.path).removeprefix(f"/{BUCKET}").strip("/")
        if not key:
            self.send_listing(parse_qs(url.query).get("prefix", [""])[0])
        elif (self.server.folder / key).is_file():
            self.send_range(self.server.folder / key)
        else:
            self.begin(404, 0)

    do_GET = do_HEAD = answer

    def send_listing(self, prefix):
        folder = self.server.folder / prefix
        entries = [entry_of(path, prefix) for path in (sorted(folder.iterdir()) if folder.is_dir() else ())]
        body = f"<ListBucketResult><KeyCount>{len(entries)}</KeyCount>{''.join(entries)}</ListBucketResult>".encode()
        self.begin(200, len(body))
        if self.command == "GET":
            self.wfile.write(body)

    def send_range(self, path):
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        size = path.stat().st_size
        length = min(int(last or size) + 1, size) - int(first)
        self.begin(206 if "Range" in self.headers else 200, length)
        if self.command == "GET" and length:
            with path.open("rb") as file:
                self.connection.sendfile(file, int(first), length)

    def begin(self, status, length):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.send_header("Last-Modified", "Wed, 01 Jan 2020 00:00:00 GMT")
        self.send_header("ETag", '"same"')
        self.end_headers()

    def log_message(self, *ignored):
        pass


@contextlib.contextmanager
def serving(folder, delay):
    """Its `requests` has the access key of each."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.delay, server.requests = folder, delay, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
