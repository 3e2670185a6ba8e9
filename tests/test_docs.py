"""Runs the examples in the docs.

A page opts in with the line `<!-- examples are tested -->`. Its `python` and `sh` blocks then run in order, in a
temporary folder with a copy of sample_data/. The Python blocks share their variables. A block that comes straight after
`<!-- not run -->` is left out.
"""

import os
import re
import shutil
import subprocess
import sysconfig

import h5py
import pytest

import replaycli
from tests.support import DATA, ROOT

OPT_IN = "<!-- examples are tested -->"
BLOCK = re.compile(r"^(?P<skip><!-- not run -->\n+)?```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if OPT_IN in page.read_text("utf-8")]


def examples_in(page):
    """Each block's language and code. Blank lines before the code make an error give its line in the page."""
    text = page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        if block["language"] in ("python", "sh") and not block["skip"]:
            yield block["language"], "\n" * text.count("\n", 0, block.start("code")) + block["code"]


def run_examples(page):
    """Run a page's examples in the current folder, and give the variables that they leave."""
    examples, variables = list(examples_in(page)), {"__name__": "__main__"}
    assert examples, f"{page.name} has no examples"
    for language, code in examples:
        if language == "python":
            exec(compile(code, str(page), "exec"), variables)
        else:
            command = ["bash", "-euo", "pipefail", "-c", code, page.name]
            result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
            assert result.returncode == 0, f"{code.strip()}\n{result.stderr.decode()}"
    return variables


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "sample_data", tmp_path / "sample_data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)


@pytest.mark.campaign
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page):
    run_examples(page)


@pytest.mark.parametrize("example", ["```python\nassert 1 > 2\n```\n", "```sh\nfalse | cat\ntrue\n```\n"])
def test_a_broken_example_fails_unless_it_is_marked(tmp_path, example):
    page = tmp_path / "page.md"
    page.write_text(example)
    with pytest.raises(AssertionError):
        run_examples(page)
    page.write_text(f"<!-- not run -->\n{example}\n```python\nran = True\n```\n")
    assert run_examples(page)["ran"]


@pytest.mark.campaign
def test_the_spec_s_verifier_accepts_the_frozen_file_and_catches_a_change():
    verify = run_examples(ROOT / "docs" / "format.md")["verify"]
    path = shutil.copy(DATA / "format1" / "buffer.h5", "frozen.h5")
    with replaycli.open(path) as buffer:
        assert verify(path) == buffer.checksum
    with h5py.File(path, "r+") as file:
        file["observations/pixels"][4, 1, 2] += 1
    with pytest.raises(ValueError, match="observations/pixels"):
        verify(path)
