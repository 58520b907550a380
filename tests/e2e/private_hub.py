"""A stand-in for the Hugging Face hub that holds one private model, since test clusters need have no route out."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

MODEL, TOKEN = "team/private", "hf_" + "t" * 30
_COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        name = path.rpartition("/")[2]
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self._reply(401, b"", "RepoNotFound")
        elif path.startswith(f"/{MODEL}/resolve/") and name in files:
            self.server.downloads[name] += self.command == "GET" and "Range" not in self.headers
            self._reply(200, files[name])
        elif re.fullmatch(rf"/api/models/{MODEL}/tree/\w+", path):
            tree = [{"type": "file", "path": name, "size": len(data), "oid": _id(data)} for name, data in files.items()]
            self._reply(200, json.dumps(tree).encode())
        elif re.fullmatch(rf"/api/models/{MODEL}(/revision/\w+)?", path):
            about = {"id": MODEL, "sha": _COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self._reply(200, json.dumps(about).encode())
        else:
            self._reply(404, b"", "EntryNotFound")

    do_HEAD = do_GET

    def _reply(self, status, content, error=""):
        self.send_response(status)
        headers = {"Content-Length": len(content), "ETag": _id(content), "X-Repo-Commit": _COMMIT}
        for header, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")


def _id(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def private_hub(checkpoint, host):
    with ThreadingHTTPServer((host, 0), _Handler) as server:
        server.files = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
        server.downloads, server.url = Counter(), f"http://{host}:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
