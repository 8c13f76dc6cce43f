"""`safestep report --html`: the page as Chromium shows it."""

import html
import json
import os
import re
import shutil
import sys

import pytest

from safestep.cli import main
from tests.cli.jobs import output, run, train
from tests.cli.test_status import fail
from tests.harness import launch

pytestmark = pytest.mark.tooling

CHROMIUM = shutil.which("chromium")
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")

# The page allows no script, so a page around it takes the measurements.
PROBE = """<iframe src="page.html" width="700" height="600"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (name) => [...page.querySelectorAll(name)];
  document.querySelector("pre").textContent = JSON.stringify({
    text: page.body.innerText,
    hidden: all("details pre").map((each) => each.textContent),
    tags: [...new Set(all("*").map((each) => each.localName))],
    elements: all("*").length,
    height: page.documentElement.scrollHeight,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    plot: all("svg").map((each) => each.getBoundingClientRect().height),
    labels: all("svg text").map((each) => each.textContent.trim()),
    marks: Object.fromEntries(all("[id^=marks-]").map(
      (each) => [each.id.slice(6), each.querySelectorAll("use").length])),
    fetched: frames[0].performance.getEntriesByType("resource").length,
  });
};</script>"""


def shown(folder, capsys):
    page = folder / "page.html"
    assert str(page) in output(capsys, "report", folder / "safestep-logs", "--html", page)
    (folder / "probe.html").write_text(PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (os.geteuid() == 0)
    words = [*(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder / 'profile'}"]
    done = launch([CHROMIUM, *words, (folder / "probe.html").as_uri()], folder)
    found = re.search(r"<pre>(\{.*?\})</pre>", done.stdout, re.DOTALL)
    assert found, done.stdout
    seen = json.loads(html.unescape(found[1]))
    assert seen["fetched"] == seen["overflow"] == 0
    assert not {"script", "img", "a", "link", "iframe"}.intersection(seen["tags"])
    return seen


@needs_chromium
@pytest.mark.slow
def test_a_job_that_skipped_failed_and_went_on(tmp_path, state, capsys):
    run(tmp_path, train, 80, [3], (43, 1, fail), world=2)
    run(tmp_path, train, 80, world=2)
    seen = shown(tmp_path, capsys)
    assert {"loss", "gradient norm", "step"} <= set(seen["labels"]) and seen["plot"][0] > 200
    assert seen["marks"].keys() == {"save", "skip", "restart", "failure"}
    assert (seen["marks"]["skip"], seen["marks"]["restart"]) == (11, 1)
    assert "after 1 restart" in seen["text"] and "steps that were kept" in seen["text"]
    assert re.search(r"rank 1\traised KeyError.*\t43\ttest_status.py:\d+ in fail", seen["text"])


MARKUP = "</pre></title><script>alert(1)</script><img src=x> {{ 7 * 7 }} $\\x$ \u202e\ud800"
AS_TEXT = MARKUP.replace("\u202e\ud800", "\\u202e\\ud800")


def write_large_run(folder):
    folder.mkdir(parents=True)
    common = {"version": 1, "time": 1e9, "script": MARKUP, "world_size": 1024}
    skip = {**common, "kind": "step", "action": "skip", "cause": "loss", "message": MARKUP}
    incidents = [{**skip, "step": 7 * n, "ranks": [n % 1024]} for n in range(100_000)]
    incidents += [{**common, "kind": f"kind {n}", "message": "x" * 9000} for n in range(200)]
    incidents.append({**common, "kind": "rollback", "step": 900_000, "checkpoint_step": 800_000})
    (folder / "incidents.jsonl").write_text("\n".join(map(json.dumps, incidents)))
    for rank in range(1024):
        line = MARKUP if rank == 517 else f"model.py:{rank % 100} in forward"
        failure = {"rank": rank, "step": 10**6, "victim": rank != 517, "error": "KeyError"}
        record = {**common, **failure, "message": f"rank {rank} failed, at {line}"}
        (folder / f"failure-rank-{rank}.json").write_text(json.dumps(record))
    steps = [*range(0, 900_000, 3000), *range(801_000, 10**6, 3000)]
    curve = {"name": "loss", "model": MARKUP, "points": [[n, 1, 2, 9] for n in steps]}
    record = {**common, "folder": str(folder), "curves": [curve], "guarded": [MARKUP]}
    (folder / "progress.json").write_text(json.dumps(record))


@needs_chromium
@pytest.mark.slow
def test_a_large_job_gives_a_short_page_on_which_text_stays_text(tmp_path, state, capsys):
    write_large_run(tmp_path / "safestep-logs" / "run")
    seen = shown(tmp_path, capsys)
    assert (tmp_path / "page.html").stat().st_size < 400_000
    assert seen["elements"] < 2000 and seen["height"] < 4000
    assert "skip (100,000)" in seen["labels"] and seen["marks"]["rollback"] == 1
    assert seen["text"].startswith(f"{AS_TEXT}: failed: KeyError in step 1000000")
    assert f"rank 517\traised KeyError\t1000000\t{AS_TEXT}" in seen["text"]
    assert "100,000 steps rolled back, 100,000 steps skipped" in seen["text"]
    assert sum(AS_TEXT in each for each in seen["hidden"]) == 6


def test_what_keeps_it_from_being_written_is_named(tmp_path, state, capsys, monkeypatch):
    def refusal(page):
        assert main(["report", str(tmp_path), "--html", str(page)]) == 2
        return capsys.readouterr().err

    assert "No run has left a record" in refusal(tmp_path / "page.html")
    (log := tmp_path / "incidents.jsonl").write_text('{"version": 1}')
    assert "No such file or directory" in refusal(tmp_path / "no" / "page.html")
    assert "is no HTML page" in refusal(log) and log.read_text() == '{"version": 1}'
    for _ in range(2):
        output(capsys, "report", tmp_path, "--html", tmp_path / "page")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "safestep[html]" in refusal(tmp_path / "page.html")
