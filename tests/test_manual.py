"""Links into the manual lead somewhere, from its own pages and from the code."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
CODE = ["*.py", "*.toml", "llama_suffix/**/*.py", "benchmarks/*.py", "buildenv/*", "ci/*.toml", ".github/**/*.yml"]
CODE += ["templates/**/*.j2", "templates/**/*.toml", "patches/*"]
UPSTREAMS_PAGE = "docs/speculative.md"


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def leads_somewhere(link, start):
    name, _, anchor = link.partition("#")
    page = start.parent / name if name else start
    if not (anchor and page.is_file()):
        return page.is_file()
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_links_between_pages():
    links = [(link, page) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))]
    assert links
    assert [f"{page.name}: {link}" for link, page in links if not leads_somewhere(link, page)] == []


def test_pages_that_the_code_names():
    texts = [path.read_text(encoding="utf-8") for pattern in CODE for path in ROOT.glob(pattern)]
    links = {link for text in texts for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", text)} - {UPSTREAMS_PAGE}
    assert links
    assert [link for link in links if not leads_somewhere(link, PAGES[0])] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in prose(PAGES[0])] == []
