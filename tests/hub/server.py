"""As much of the Hub's HTTP interface as pushing and pulling need, on loopback."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import ModelCard

USER = "tester"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # id -> branch or commit -> file name -> bytes
        self.private = set()
        self.read_only = set()  # repositories that the token may not write to
        self.withheld = set()  # file names that are refused

    def files(self, repo_id, branch="main"):
        return self.repos[repo_id][branch]

    def publish(self, repo_id, files):
        self.repos[repo_id] = {"main": files}

    def commit_of(self, repo_id, revision):
        files = dict(self.repos[repo_id][revision])
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.repos[repo_id][commit] = files
        return commit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        repo = r"(?P<repo_id>[^/]+/[^/]+)"
        routes = {
            "/api/repos/create": self.create,
            "/api/validate-yaml": self.validate,
            f"/api/models/{repo}(/revision/(?P<revision>.+))?": self.info,
            f"/api/models/{repo}/auth-check/write": self.may_write,
            f"/api/models/{repo}/tree/(?P<revision>[^/]+)": self.tree,
            f"/api/models/{repo}/branch/(?P<branch>.+)": self.branch,
            f"/api/models/{repo}/preupload/(?P<revision>.+)": self.preupload,
            f"/api/models/{repo}/commit/(?P<revision>.+)": self.commit,
            f"/{repo}/resolve/(?P<revision>[^/]+)/(?P<name>.+)": self.download,
        }
        for pattern, respond in routes.items():
            if match := re.fullmatch(pattern, unquote(urlsplit(self.path).path)):
                parts = {name: value or "main" for name, value in match.groupdict().items()}
                if "repo_id" in parts and parts["repo_id"] not in self.server.repos:
                    return self.missing("Repo")
                if "revision" in parts and parts["revision"] not in self.server.repos[parts["repo_id"]]:
                    return self.missing("Revision")
                return respond(**parts)
        return self.missing("Entry")

    do_HEAD = do_POST = do_GET

    def create(self):
        request = json.loads(self.body)
        repo_id = f"{request.get('organization') or USER}/{request['name']}"
        if repo_id in self.server.read_only:
            return self.reply({}, 403)
        self.server.repos.setdefault(repo_id, {"main": {}})
        if request.get("private") or request.get("visibility") == "private":
            self.server.private.add(repo_id)
        return self.reply({"url": f"{self.server.url}/{repo_id}"})

    def may_write(self, repo_id):
        self.reply({}, 403 if repo_id in self.server.read_only else 200)

    def validate(self):
        ModelCard(json.loads(self.body)["content"])
        self.reply({})

    def info(self, repo_id, revision):
        siblings = [{"rfilename": name} for name in self.server.files(repo_id, revision)]
        self.reply({"id": repo_id, "sha": self.server.commit_of(repo_id, revision), "siblings": siblings, "tags": []})

    def tree(self, repo_id, revision):
        files = self.server.files(repo_id, revision).items()
        self.reply([dict(type="file", path=name, size=len(x), oid=hashlib.sha1(x).hexdigest()) for name, x in files])

    def branch(self, repo_id, branch):
        self.server.repos[repo_id].setdefault(branch, dict(self.server.files(repo_id)))
        self.reply({})

    def preupload(self, repo_id, revision):
        files = json.loads(self.body)["files"]
        self.reply({"files": [{"path": x["path"], "uploadMode": "regular", "shouldIgnore": False} for x in files]})

    def commit(self, repo_id, revision):
        if "create_pr=1" in self.path:
            self.server.repos[repo_id]["refs/pr/1"] = dict(self.server.files(repo_id, revision))
            revision = "refs/pr/1"
        files = self.server.files(repo_id, revision)
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        commit = self.server.commit_of(repo_id, revision)
        url = f"{self.server.url}/{repo_id}"
        self.reply(dict(commitOid=commit, commitUrl=f"{url}/commit/{commit}", pullRequestUrl=f"{url}/discussions/1"))

    def download(self, repo_id, revision, name):
        headers = {"X-Repo-Commit": self.server.commit_of(repo_id, revision)}
        if name in self.server.withheld:
            return self.reply({}, 403)
        if (content := self.server.files(repo_id, revision).get(name)) is None:
            return self.missing("Entry", headers)
        return self.reply(content, headers=headers | {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'})

    def missing(self, what, headers=None):
        self.reply({"error": f"{what} not found"}, 404, {"X-Error-Code": f"{what}NotFound", **(headers or {})})

    def reply(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(content)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
