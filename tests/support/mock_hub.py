"""A Hub on loopback, which records what it sends."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def _file(self, name, data):
        hub, asked = self.server, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if asked and hub.has_ranges:
            data = data[int(asked[1]) : int(asked[2]) + 1]
        if not asked:
            hub.downloads.append(name)
        hub.sent += len(data)
        self._reply(206 if asked and hub.has_ranges else 200, data)

    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        hub.requests.append(path)
        found = re.fullmatch(r"/(api/models/|storage/)?([^/]+/[^/]+)(?:/\w+/\w+)?/?(.*)", path)
        if hub.is_down:
            return self._reply(503)
        is_allowed = hub.token is None or self.headers["Authorization"] == f"Bearer {hub.token}"
        if not (found and found[2] in hub.repositories and is_allowed):
            return self._reply(404, X_Error_Code="RepoNotFound")
        (kind, repository, name), files = found.groups(), hub.repositories[found[2]]
        commit = hashlib.sha1(repr(sorted(files)).encode()).hexdigest()
        if kind == "api/models/" and "/tree/" in path:
            # A tokenizer looks for a folder of further templates.
            return self._reply(200, b"[]")
        if kind == "api/models/":
            listed = [{"rfilename": each, "size": len(data)} for each, data in files.items()]
            listing = {"id": repository, "sha": commit, "siblings": listed}
            return self._reply(200, json.dumps(listing).encode())
        if name not in files:
            return self._reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if self.command == "HEAD":
            digest = hashlib.sha256(files[name]).hexdigest()
            return self._reply(200, files[name], ETag=f'"{digest}"', X_Repo_Commit=commit)
        if kind is None:
            return self._reply(302, Location=f"/storage{self.path}")
        return self._file(name, files[name])

    do_HEAD = do_GET


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories = {}
        """The bytes of each one's files."""
        self.requests, self.downloads, self.sent = [], [], 0
        self.token, self.has_ranges, self.is_down = None, True, False


@contextmanager
def mock_hub(monkeypatch, cache):
    with MockHub() as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        # Transformers' client keeps the endpoint that it was made with.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
