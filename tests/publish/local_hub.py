"""A small Hub on the loopback interface: enough of its HTTP API to push to and load from."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

WRITER, READER = "hf_write_token", "hf_read_token"


class LocalHub(ThreadingHTTPServer):
    """Every repository is private. `refs[repo][revision]` is a commit, and `commits[commit]` its files."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.refs, self.commits, self.created = f"http://127.0.0.1:{self.server_port}", {}, {}, {}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def commit(self, repo, files, revision="main"):
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[sha] = files
        self.refs.setdefault(repo, {}).update({revision: sha, sha: sha})
        return sha

    def files(self, repo, revision="main"):
        return self.commits[self.refs[repo][revision]]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def answer(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in (WRITER, READER):
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/whoami-v2":
            role = "write" if token == WRITER else "read"
            return self.reply({"name": "me", "orgs": [{"name": "team"}], "auth": {"accessToken": {"role": role}}})
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization'] or 'me'}/{request['name']}"
            if not (exists := repo in hub.refs):
                hub.created[repo] = request
                hub.commit(repo, {})
            return self.reply({"url": f"{hub.url}/{repo}"}, 409 if exists else 200)

        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)(?:/(.*))?)?", path)
        if route is None or route[1] not in hub.refs:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        repo, action, revision, name = route.groups()
        if action == "auth-check":
            return self.reply({}, 200 if token == WRITER else 403)
        if (sha := hub.refs[repo].get(revision or "main")) is None:
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        files = dict(hub.commits[sha])
        if action in (None, "revision"):
            return self.reply({"id": repo, "sha": sha, "siblings": [{"rfilename": name} for name in files]})
        if action == "tree" and not name:
            return self.reply([{"type": "file", "path": p, "size": len(data), "oid": sha} for p, data in files.items()])
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]})
        if action == "commit":
            if repo.endswith("full"):
                return self.reply({"error": "Storage limit reached"}, 400)
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            sha = hub.commit(repo, files, revision)
            return self.reply({"commitUrl": f"{hub.url}/{repo}/commit/{sha}", "commitOid": sha})
        if action == "resolve" and name in files:
            return self.reply(files[name], X_Repo_Commit=sha, ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"')
        return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)

    do_GET = do_HEAD = do_POST = answer
