"""The reference pages keep up with the code, and the manual's links lead somewhere."""

import re
import runpy

import pytest

import replaycli
from tests.support import ROOT

DOCS = ROOT / "docs"


def test_the_command_reference_is_current():
    expected = runpy.run_path(str(DOCS / "make_cli_reference.py"))["reference"]()
    found = (DOCS / "cli.md").read_text("utf-8")
    assert found == expected, "docs/cli.md is stale; regenerate it with: python docs/make_cli_reference.py"


def test_the_library_reference_has_a_line_for_every_public_name():
    first_cells = re.findall(r"^\| (.*?) \|", (DOCS / "library.md").read_text("utf-8"), re.MULTILINE)
    listed = set(re.findall(r"`(\w+)", " ".join(first_cells)))
    samplers = replaycli.UniformSampler, replaycli.PrioritizedSampler, replaycli.PartitionedSampler
    members = {name for kind in (replaycli.LiveBuffer, *samplers) for name in dir(kind) if not name.startswith("_")}
    assert {*dir(replaycli), *members} - listed == set()


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_in(target), link
