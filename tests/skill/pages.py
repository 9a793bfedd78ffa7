"""The pages, as a Markdown parser sees them."""

import re
from collections import Counter
from functools import cache

from markdown_it import MarkdownIt

from tests.support.running import ROOT


def pages_in(folder):
    return sorted([*folder.glob("*.md"), *folder.glob("references/**/*.md"), *folder.glob("sub-skills/**/*.md")])


PAGES = pages_in(ROOT)


@cache
def _parsed(text):
    return MarkdownIt().enable("table").parse(re.sub(r"\A---\n.*?\n---\n", "", text, flags=re.S))


def tokens_of(page):
    """Blocks, each followed by its inline parts."""
    return [token for block in _parsed(page.read_text()) for token in (block, *(block.children or []))]


def sections_of(page):
    """Each heading's anchor as GitHub makes it, its text, and the tokens under it."""
    tokens, seen, sections = tokens_of(page), Counter(), []
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        if token.type == "heading_open":
            slug = re.sub(r"[^\w\- ]", "", following.content.lower()).replace(" ", "-")
            sections.append((f"{slug}-{seen[slug]}" if seen[slug] else slug, following.content, []))
            seen[slug] += 1
        elif sections:
            sections[-1][2].append(token)
    return sections


def links_of(page):
    """The file and anchor of each link or picture that does not lead to the web."""
    links = [token.attrs.get("href") or token.attrs.get("src") for token in tokens_of(page)]
    local = [link.partition("#") for link in links if link and not link.startswith(("http://", "https://"))]
    return [((page.parent / name).resolve() if name else page, anchor) for name, _, anchor in local]


def dead_links(folder):
    def is_alive(path, anchor):
        is_there = path.exists() and path.is_relative_to(folder)
        return is_there and (not anchor or anchor in [section[0] for section in sections_of(path)])

    links = [(page, *link) for page in pages_in(folder) for link in links_of(page)]
    return [f"{page.name}: {path}#{anchor}" for page, path, anchor in links if not is_alive(path, anchor)]


def absent_files(folder):
    """Files that a page names and the folder lacks. A section that says "checkout" may name the checkout's."""
    absent = []
    for page in pages_in(folder):
        for _, _, tokens in sections_of(page):
            code = " ".join(token.content for token in tokens if token.type in ("code_inline", "fence"))
            home = ROOT if any("checkout" in token.content for token in tokens) else folder
            names = re.findall(r"(?<![\w/.-])(?:scripts|runtime|tests|\.ci)/[\w./-]*", code)
            absent += [f"{page.relative_to(folder)}: {name}" for name in names if not (home / name).exists()]
    return absent
