import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


@pytest.fixture(scope="module")
def tests():
    files = list(ROOT.glob("tests/**/test_*.py"))
    functions = (re.findall(r"def (test_\w+)", file.read_text()) for file in files)
    return {file.stem for file in files}.union(*functions)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_tests_pages_and_headings_that_exist(page, tests):
    text = page.read_text()
    assert set(re.findall(r"\btest_\w+", text)) <= tests
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
