"""A Hugging Face Hub on the loopback interface, with injectable failures."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}  # by (repository, revision)
        self.files = {}  # by commit, then by name
        self.api_failures = []  # an HTTP status or "hang" for each of the next API requests
        self.cut_downloads = 0
        self.requests = []
        self.closing = threading.Event()

    def publish(self, repository, directory, revision="main"):
        """Serve the files of `directory`, and return their commit."""
        files = {path.name: path.read_bytes() for path in sorted(directory.iterdir())}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.files[commit] = files
        self.commits |= {(repository, revision): commit, (repository, commit): commit}
        return commit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, status, body=b"", headers=(), length=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:length])

    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if match := re.fullmatch(
            r"/api/models/([^/]+/[^/]+)/(revision|tree)/([^/?]+).*", self.path
        ):
            self.answer_api(*match.groups())
        elif match := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", self.path):
            self.send_file(hub.commits[match[1], match[2]], match[3])
        else:
            self.send(404)

    do_HEAD = do_GET

    def answer_api(self, repository, endpoint, revision):
        hub = self.server
        failure = hub.api_failures.pop(0) if hub.api_failures else None
        if failure == "hang":
            hub.closing.wait(20)
        elif failure:
            self.send(failure, b"token hf_secret", {"X-Error-Code": "GatedRepo" * (failure == 403)})
        elif (commit := hub.commits.get((repository, revision))) is None:
            self.send(404, b"token hf_secret", {"X-Error-Code": "RepoNotFound"})
        elif endpoint == "tree":
            files = hub.files[commit].items()
            tree = [{"type": "file", "path": n, "size": len(b), "oid": "0" * 40} for n, b in files]
            self.send(200, json.dumps(tree).encode())
        else:
            siblings = [{"rfilename": name} for name in hub.files[commit]]
            info = {"id": repository, "sha": commit, "siblings": siblings}
            self.send(200, json.dumps(info).encode())

    def send_file(self, commit, name):
        hub = self.server
        if name not in hub.files[commit]:
            self.send(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            return
        body = hub.files[commit][name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            body = body[int(span[1]) : int(span[2] or len(body)) + 1]
        is_cut = self.command == "GET" and name == "model.safetensors" and hub.cut_downloads > 0
        hub.cut_downloads -= is_cut
        self.send(206 if span else 200, body, headers, length=0 if is_cut else None)


@contextmanager
def serve_hub(monkeypatch, cache_directory):
    """Point huggingface_hub at a new mock and an empty cache, and skip its waits."""
    with MockHub() as hub:
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache_directory / "hub"),
            "HF_ASSETS_CACHE": str(cache_directory / "assets"),
            "HF_HUB_DOWNLOAD_TIMEOUT": 5,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        monkeypatch.setattr("time.sleep", lambda _: None)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
