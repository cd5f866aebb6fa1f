"""The manual's pages, and the examples and links in them."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]

_FILE = r"([\w./-]+\.(?:py|ya?ml|jsonl?|csv))"


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    text: str
    name: str | None
    """Of the file that it shows: from a comment that opens it, or from a sentence before it that ends in `name`:"""

    def __str__(self):
        return f"{self.page.name}:{self.line}"


class Page:
    def __init__(self, path):
        self.path = path
        self._tokens = MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))
        self._inline = [child for token in self._tokens for child in token.children or ()]

    def __str__(self):
        return self.path.name

    def blocks(self, *languages):
        """Those in the languages, or all."""
        found = (self._block(index) for index, token in enumerate(self._tokens) if token.type == "fence")
        return [block for block in found if not languages or block.language in languages]

    def files(self):
        """A comment may stand for a file of rows, as in: a line of rows.jsonl is {...}"""
        blocks = self.blocks()
        rows = [found for block in blocks for found in re.findall(rf"a line of {_FILE} is (\{{.*\}})", block.text)]
        return {name: f"{row}\n" * 2 for name, row in rows} | {block.name: block.text for block in blocks if block.name}

    def code_spans(self):
        return [token.content for token in self._inline if token.type == "code_inline"]

    def links(self):
        targets = (token.attrs.get("href") or token.attrs.get("src") for token in self._inline)
        return [target for target in targets if target and not re.match(r"\w+:", target)]

    def anchors(self):
        """As GitHub makes them."""
        anchors = []
        for opening, title in zip(self._tokens, self._tokens[1:], strict=False):
            if opening.type == "heading_open":
                words = "".join(child.content for child in title.children).lower()
                anchors.append(re.sub(r"[^\w -]", "", words).replace(" ", "-"))
        return {f"{each}-{n}" if (n := anchors[:index].count(each)) else each for index, each in enumerate(anchors)}

    def _block(self, index):
        token, before = self._tokens[index], self._tokens[max(index - 2, 0)].content
        named = re.match(rf"# {_FILE}[;\n]", token.content) or re.search(rf"`{_FILE}`:$", before)
        return Block(self.path, token.map[0] + 1, token.info.strip(), token.content, named and named[1])


PAGES = {path: Page(path) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def blocks(*languages):
    return [block for page in PAGES.values() for block in page.blocks(*languages)]
