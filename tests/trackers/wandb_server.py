"""Answers as much of W&B's protocol as it takes to resume a run, and keeps the rows."""

import gzip
import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        self.server.received.append(body)
        request, rows = json.loads(body), self.server.rows
        if history := request.get("files", {}).get("wandb-history.jsonl"):
            rows[history["offset"] :] = history["content"]
        answer = json.dumps({"data": self.answer(request, rows)}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def answer(self, request, rows):
        query, name = request.get("query", ""), (request.get("variables") or {}).get("name")
        project = {"id": "1", "name": "keblm-ray", "entity": {"id": "1", "name": "team"}}
        run = {"id": "1", "name": name, "project": project, "historyLineCount": len(rows)}
        if "upsertBucket" in query:
            return {"upsertBucket": {"bucket": run, "inserted": not rows}}
        if "RunResumeStatus" in query:
            run |= {"historyTail": json.dumps(rows[-1:]), "eventsTail": "[]", "config": "{}"}
            run |= {"summaryMetrics": "{}", "eventsLineCount": 0, "logLineCount": 0}
            return {
                "model": project | {"bucket": run | {"wandbConfig": '{"t": 1}'} if rows else None}
            }
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        if "viewer" in query:
            return {"viewer": {"id": "1", "entity": "team", "username": "user", "flags": "{}"}}
        return {}

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.rows, server.received = [], []
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
