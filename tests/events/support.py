"""Alert commands, and a webhook on loopback."""

import contextlib
import http.server
import json
import re
import shlex
import sys
import threading
from pathlib import Path

from tests.harness.launchers import ROOT
from tests.watch.support import wait_until

SECRET = "hunter2"


def appending_command(folder):
    """Its last word is a secret, which it also prints."""
    script = 'cat >> "$0"; echo "$1"; echo "$1" >&2'
    return ["sh", "-c", script, str(Path(folder, "alerts.jsonl")), SECRET]


def slack_command(folder):
    """The manual's script, which posts to SLACK_WEBHOOK_URL."""
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "alerts.md").read_text(), re.DOTALL)
    (folder / "notify_slack.py").write_text(code)
    return shlex.join([sys.executable, str(folder / "notify_slack.py")])


def alerts(folder, name="alerts.jsonl"):
    path = Path(folder, name)
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def await_alerts(folder):
    """The command of a job that has ended may still be running."""
    wait_until(lambda: alerts(folder))
    return alerts(folder)


def append(incident):
    with open("called.jsonl", "a") as file:
        file.write(json.dumps(incident) + "\n")


def called(folder):
    return alerts(folder, "called.jsonl")


@contextlib.contextmanager
def webhook():
    """Yields the variables that lead to it, and the list of JSON bodies that were posted."""
    bodies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            address = f"http://127.0.0.1:{server.server_port}/{SECRET}"
            yield {"SLACK_WEBHOOK_URL": address, "no_proxy": "127.0.0.1"}, bodies
        finally:
            server.shutdown()
