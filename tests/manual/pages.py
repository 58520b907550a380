"""The README and the manual, read as GitHub reads them."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(path.relative_to(ROOT)) for pattern in ("*.md", "docs/*.md") for path in ROOT.glob(pattern))


@dataclass(frozen=True)
class Example:
    """A fenced block, or one command of a shell block or a transcript."""

    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def words(self):
        return shlex.split(self.text.removeprefix("$ "), comments=True)

    def compiled(self):
        """A traceback through it shows the page's own lines."""
        return compile("\n" * (self.line - 1) + self.text, ROOT / self.page, "exec")


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def spans(page, kind):
    return [span for token in tokens(page) for span in token.children or () if span.type == kind]


def examples(*pages):
    for page in pages:
        for token in tokens(page):
            if token.type in ("fence", "code_block"):
                block = Example(page, token.map[0] + 2, token.info, token.content)
                if block.language == "sh":
                    yield from _commands(block, r"(?![#\s])")
                else:
                    yield block
                    yield from _commands(block, r"\$ ")


def anchors(page):
    titles = (title for token, title in pairwise(tokens(page)) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.content.lower()).replace(" ", "-") for title in titles}


def _commands(block, start):
    for found in re.finditer(rf"^ *({start}(?:\\\n|.)+)", block.text, re.MULTILINE):
        line = block.line + block.text.count("\n", 0, found.start())
        yield Example(block.page, line, "sh", found[1].replace("\\\n", " "))
