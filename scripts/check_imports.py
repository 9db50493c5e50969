"""Check that modules import in one direction: down each crate's floors, and never in a circle."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# From the top. A module that is not listed is a plain type, and lies below them all.
FLOORS = {
    "src": "cli > job > language > files > train > plan > compile > section builder data > observe",
    "runtime/src": "pipeline standalone > actors > checkpoint cluster > link > schedule",
    "stages/src": "lower > passes > ir",
    "kernels/src": "device > cpu cuda naive > kernel",
}

Module = tuple[str, ...]


def paths_in(tree: str) -> Iterator[Module]:
    """The paths of a `use` tree such as `a::{b, c::{d, e}}`."""
    inner = re.search(r"([\w:]*)\{([^{}]*)\}", tree)
    if inner:
        spread = ",".join(inner[1] + leaf.strip() for leaf in inner[2].split(",") if leaf.strip())
        yield from paths_in(tree[: inner.start()] + spread + tree[inner.end() :])
    else:
        yield from (tuple(path.split(" as ")[0].strip().split("::")) for path in tree.split(","))


def read_crate(folder: Path) -> dict[Module, str]:
    """Each module's code, without its comments and tests."""
    code = {}
    for file in folder.rglob("*.rs"):
        *folders, name = file.relative_to(folder).with_suffix("").parts
        module = (*folders, *([] if name in ("lib", "main", "mod") else [name]))
        if name not in ("tests", "conformance"):
            code[module] = re.sub(r"//.*", "", file.read_text().split("\nmod tests {")[0])
    return code


def home_of(path: Module, module: Module, code: dict[Module, str]) -> Module:
    """The module that defines what a path names, past any that only pass it on."""
    for name in path:
        if name == "crate":
            module = module[:1] if module[:1] == ("cli",) else ()
        elif name == "super":
            module = module[:-1]
        elif (*module, name) in code:
            module = (*module, name)
        else:
            trees = re.findall(r"^(?:pub\S* )?use ([^;]*);", code[module], re.MULTILINE)
            sources = (source for tree in trees for source in paths_in(tree) if source[-1] == name)
            source = next(sources, ())
            is_ours = source and (source[0] in ("crate", "super") or (*module, source[0]) in code)
            return home_of(source, module, code) if is_ours else module
    return module


def faults_of(crate: str) -> Iterator[str]:
    code, floors = read_crate(ROOT / crate), [floor.split() for floor in FLOORS[crate].split(">")]
    depth = defaultdict(lambda: len(floors), {n: at for at, all in enumerate(floors) for n in all})
    imports: dict[Module, set[Module]] = defaultdict(set)
    for module, text in code.items():
        if module[:1] == ("cli",) and re.search(r"\bsternwheel_\w+::", text):
            yield f"{'::'.join(module)} imports a crate below the public API"
        trees = re.findall(r"\b(?:crate|super)::(?:\w+::)*(?:\{[^;]*\}(?=;)|\w+)", text)
        for path in (path for tree in trees for path in paths_in(tree)):
            home = home_of(path, module, code)
            # The two siblings that the import joins. A child may use its parent.
            pairs = enumerate(zip(module, home, strict=False))
            fork = next((at for at, (a, b) in pairs if a != b), None)
            if fork == 0 and depth[home[0]] < depth[module[0]]:
                yield f"{'::'.join(module)} imports {'::'.join(path)} from a higher floor"
            elif fork is not None:
                imports[module[: fork + 1]].add(home[: fork + 1])
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        yield "a circle: " + " < ".join("::".join(module) for module in error.args[1])


if __name__ == "__main__":
    faults = [f"{crate}: {fault}" for crate in FLOORS for fault in faults_of(crate)]
    sys.exit("\n".join(faults) or 0)
