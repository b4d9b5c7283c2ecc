"""The two routes of the hub that a download takes, as a script for `WebServer`."""

import hashlib
import json
import re


class Hub:
    def __init__(self, server, cache):
        self.server = server
        self.options = {"hf_endpoint": server.url, "hf_cache_dir": cache, "hf_token": False}
        self.git_hash = "sha1"
        self.commits = {}
        self.refs = {}
        self.headers_of = lambda data: {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        self.lfs_of = lambda data: None
        self.spoil = lambda request: None
        server.script = self.answer

    def publish(self, files, ref="main"):
        commit = hashlib.new(self.git_hash, repr(sorted(files.items())).encode()).hexdigest()
        self.commits[commit], self.refs[ref] = files, commit
        return commit

    def downloads(self):
        fetched = [
            file for method, file, _ in self.server.requests if method == "GET" and "/resolve/" in file
        ]
        return sorted(file.rpartition("/")[2] for file in fetched)

    def answer(self, request):
        refs = "|".join([*self.refs, r"[^/]+"])
        route = rf"api/models/org/name/revision/({refs})|org/name/resolve/({refs})/(.+)"
        if not (match := re.fullmatch(route, request.file)):
            return request.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        commit = self.refs.get(revision := match[1] or match[2], revision)
        if (files := self.commits.get(commit)) is None:
            return request.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if match[1]:
            siblings = [{"rfilename": name, "lfs": self.lfs_of(data)} for name, data in files.items()]
            info = {"id": "org/name", "sha": commit, "siblings": siblings}
            return request.reply(200, json.dumps(info).encode())
        if (data := files.get(match[3])) is None:
            return request.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, **self.headers_of(data)}
        if request.range:
            self.server.files[request.file] = data
            return request.serve(headers=headers)
        request.reply(200, data, headers, self.spoil(request))
