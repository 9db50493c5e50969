"""Compare the public API with tests/api.txt, as `cargo doc --no-deps` last showed it.

A line that goes or changes is a break. After an addition, `--write` brings the listing up to date.
"""

import argparse
import difflib
import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = ROOT / "target/doc/sternwheel"
LISTING = ROOT / "tests/api.txt"
DECLARATION = re.compile(
    r'<pre class="rust item-decl">(.*?)</pre>|<h[34] class="code-header">(.*?)</h[34]>', re.DOTALL
)
# Those that come from the compiler, and that no program is likely to lean on.
UNLISTED = re.compile(r"\b(Freeze|StructuralPartialEq|\w*Unpin|\w*UnwindSafe) for ")


def plain(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>", "", markup).replace("<div", " <div")
    text = " ".join(html.unescape(re.sub(r"<[^>]+>", "", markup)).split())
    return text.replace("( ", "(").replace(", )", ")").replace(" ⓘ", "")


def declarations(page: str) -> Iterator[str]:
    """The item, what it implements, and its own methods."""
    own = re.split(r'id="(?:blanket-implementations|deref-methods)', page)[0]
    is_inherent = False
    for item, header in DECLARATION.findall(own):
        line = plain(item or header)
        if line.startswith("impl"):
            is_inherent = " for " not in line
        if item or (line.startswith(("impl", "type ")) and not UNLISTED.search(line)):
            yield line
        elif is_inherent:
            yield f"    {line}"


def listing() -> list[str]:
    index = (PAGES / "all.html").read_text()
    lines = []
    for link, name in sorted(set(re.findall(r'<li><a href="([\w/.]+\.html)">(.*?)</a>', index))):
        lines += [f"# {name}", *declarations((PAGES / link).read_text()), ""]
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    found = listing()
    if parser.parse_args().write:
        LISTING.write_text("\n".join(found))
    elif changes := list(difflib.unified_diff(LISTING.read_text().split("\n"), found, lineterm="")):
        sys.exit("\n".join(["The public API is not that of tests/api.txt:", *changes]))


if __name__ == "__main__":
    main()
