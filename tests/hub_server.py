"""A stand-in for the Hugging Face Hub on loopback, which serves one folder as a gated dataset repository."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPOSITORY, TOKEN = "lab/robots", "hf_hunter2"


class Hub(ThreadingHTTPServer):
    """`fetched` lists the ranges asked for. The next `drops` answers that start past a file's first byte are cut."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.fetched, self.drops = folder, [], 0
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, folder = urlsplit(self.path), self.server.folder
        path = unquote(url.path)
        if re.fullmatch(rf"/api/datasets/{REPOSITORY}(/revision/\w+)?", path):
            self._answer(200, json.dumps({"id": REPOSITORY}).encode())
        elif (tree := re.fullmatch(rf"/api/datasets/{REPOSITORY}/tree/\w+/?(.*)", path)) and (
            folder / tree[1]
        ).is_dir():
            is_recursive = parse_qs(url.query)["recursive"][0].lower() == "true"
            entries = sorted((folder / tree[1]).glob("**/*" if is_recursive else "*"))
            self._answer(200, json.dumps(list(map(self._entry, entries))).encode())
        elif file := re.fullmatch(rf"/datasets/{REPOSITORY}/resolve/\w+/(.+)", path):
            self._serve(file[1])
        else:
            self._answer(404, code="EntryNotFound" if tree else "RepoNotFound")

    def _entry(self, path):
        content = path.read_bytes() if path.is_file() else b""
        return {
            "type": "file" if path.is_file() else "directory",
            "path": path.relative_to(self.server.folder).as_posix(),
            "size": len(content),
            "oid": hashlib.sha1(content).hexdigest(),
        }

    def _serve(self, name):
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._answer(401, code="GatedRepo")
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        self.server.fetched.append((name, first, last + 1))
        body = (self.server.folder / name).read_bytes()[first : last + 1]
        is_dropped = first > 0 and self.server.drops > 0
        self.server.drops -= is_dropped
        return self._answer(206, body, sent=len(body) // 2 if is_dropped else None)

    def _answer(self, status, body=b"", code=None, sent=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(body[:sent])

    def log_message(self, *arguments):
        pass
