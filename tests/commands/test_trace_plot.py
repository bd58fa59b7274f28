# SPDX-License-Identifier: GPL-2.0
"""gmm trace plot."""

import json
import re
import resource
import shutil
import signal
import subprocess
from html.parser import HTMLParser

import pytest
from lifetimes import write_trace
from programs import BUILD

HOSTILE = "</script><!--<script><img src=x onerror=alert(1)>&amp;\"'\u00e9"
STORAGES = [(0, 3, 4096, "cuda:0"), (1, 2, 1024, "cuda:0"), (4, 5, 8, "<img>")]


class Page(HTMLParser):
    """Its tags, and the text of each element that has an id."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.text, self.within = [], {}, None
        self.feed(markup.decode())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.within = dict(attrs).get("id", None if tag == "script" else self.within)

    def handle_data(self, data):
        self.text[self.within] = self.text.get(self.within, "") + data


@pytest.fixture
def trace(tmp_path):
    return write_trace(tmp_path / "<img>.json", STORAGES, HOSTILE)


def test_the_page_has_the_storages_and_needs_nothing_else(gmm, trace):
    markup = gmm("trace", "plot", trace).stdout
    page = Page(markup)
    assert page.tags.count("script") == 2 and "img" not in page.tags
    assert not re.search(rb"https?:|url\(|@import", markup)
    data = json.loads(page.text["trace"])
    assert HOSTILE in data["names"]
    assert [[row[:4] for row in device["storages"]] for device in data["devices"]] == [
        [[0, 3, 0, 4096], [1, 2, 4096, 1024]],
        [[4, 5, 0, 8]],
    ]


def test_controls_and_stray_bytes_are_spelt_out(gmm, tmp_path):
    trace = write_trace(tmp_path / "\udcff.json", STORAGES, "a\u202eb")
    data = json.loads(Page(gmm("trace", "plot", trace).stdout).text["trace"])
    assert data["file"] == r"\xff.json"
    assert r"a\xe2\x80\xaeb" in data["names"]


def test_no_file_is_lost(gmm, trace, tmp_path):
    text, old = trace.read_bytes(), tmp_path / "old.html"
    old.write_text("old")
    assert b"the trace itself" in gmm("trace", "plot", trace, trace, status=1).stderr
    gmm("trace", "plot", tmp_path / "missing.json", old, status=1)
    assert (trace.read_bytes(), old.read_text()) == (text, "old")
    assert b"No space left" in gmm("trace", "plot", trace, "/dev/full", status=1).stderr


def test_a_page_is_replaced_whole_or_not_at_all(gmm, trace, tmp_path):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    old, link = tmp_path / "old.html", tmp_path / "link"
    old.write_text("old")
    old.chmod(0o640)
    link.symlink_to(old)
    command = [BUILD / "bin/gmm", "trace", "plot", trace, link]
    done = subprocess.run(command, preexec_fn=limit, capture_output=True)
    assert done.returncode == 1 and b"File too large" in done.stderr
    assert old.read_text() == "old" and set(tmp_path.iterdir()) == {trace, old, link}

    gmm("trace", "plot", trace, link)
    assert old.read_bytes() == gmm("trace", "plot", trace).stdout
    assert link.is_symlink() and old.stat().st_mode & 0o777 == 0o640


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_names_as_text(gmm, trace, tmp_path):
    out = tmp_path / "page.html"
    gmm("trace", "plot", trace, out)
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}/profile", out.as_uri()]
    page = Page(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout)
    assert "img" not in page.tags and page.tags.count("canvas") == 4
    assert page.text["file"] == "<img>.json"
    assert page.text["tiles"].startswith("Resident peak")
    assert "Live peak5 KiB" in page.text["tiles"]
    assert HOSTILE in page.text["legend"] and HOSTILE in page.text["largest"]
