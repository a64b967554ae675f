"""The docs' links lead somewhere, and their tables are those of benchmarks/results/."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("model_cards/**/*.md")]
every_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


@every_page
def test_tables_are_those_of_the_stored_results(page, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from tables import with_tables

    text = page.read_text(encoding="utf-8")
    assert text == with_tables(text), "Run `python benchmarks/tables.py`."
