"""`warptape features`: the library's entries, as text, as the manual's page or as an editor's snippets."""

import itertools
import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.catalogue import Entry, catalogue
from warptape.research.labels.entries import LABEL_ENTRIES

_PAGE_HEAD = """# Functions

Every input and function of the [feature language](features.md). Each formula is the implementation.
`warptape features NAME` prints an entry, other words search them all,
and `warptape features --markdown` writes this page.

- `n` is a window: a count, or a duration such as `'30s'`. Warm-ups are for counts; a duration is ready
  at its first value.
- The series after a `*` can be left out, given by name, or all given first: `atr(14)`,
  `atr(14, close=mid)` and `atr(high, low, close, 14)`. With nothing before the `*`, the brackets
  can go too.
- [TA-Lib's functions](libraries.md#ta-lib) are in upper case. Their warm-ups are for the default arguments,
  and `warptape features NAME` prints their formulas."""

Groups = dict[str, list[Entry]]


def features(
    words: Annotated[
        list[str] | None, typer.Argument(help="A name, such as ema, or words to search for.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Write the manual's page.")] = False,
    snippets: Annotated[
        bool, typer.Option("--snippets", help="Write completions for an editor, as VS Code's snippets.")
    ] = False,
) -> None:
    """List or search the inputs and functions that features can use. A name gives its formula and warm-up."""
    search = " ".join(words or ()).lower()
    known = (*catalogue(), *LABEL_ENTRIES)
    named = [entry for entry in known if search in map(str.lower, entry.names)]
    entries = named or _matching(known, search)
    groups: Groups = {}
    for entry in entries:
        groups.setdefault(entry.group, []).append(entry)
    if snippets:
        typer.echo(json.dumps({entry.name: _as_snippet(entry) for entry in entries}, indent=2))
    elif markdown:
        typer.echo("\n\n".join(_page(groups)))
    elif named:
        typer.echo("\n\n".join(map(_as_text, named)))
        if related := [
            each.name for each in known if f"_{search}_" in f"{each.name}_" and each.name[0] != "_"
        ]:
            typer.echo(f"\nSee also {', '.join(related)}.")
    else:
        typer.echo("\n\n".join("\n".join([group, *map(_as_line, own)]) for group, own in groups.items()))


def _matching(known: Sequence[Entry], search: str) -> list[Entry]:
    """The entries that have every word, in a name, a parameter, the subject or the description."""
    listed = [entry for entry in known if not entry.name.startswith("_")]
    texts = (
        f"{each.signature} {each.also} {each.group} {each.means} {each.about}".lower() for each in listed
    )
    found = list(itertools.compress(listed, (all(word in text for word in search.split()) for text in texts)))
    if not found:
        from warptape.kernels.features.parser import suggestion

        names = [name for entry in listed for name in entry.names]
        raise WarptapeError(f"no input or function matches {search!r}{suggestion(search, names)}")
    return found


def _summary(entry: Entry) -> str:
    return entry.means or entry.about or entry.formula.replace("\n", "; ")


def _outputs(entry: Entry) -> list[str]:
    """The fields of the record that a formula ends with."""
    return re.findall(r"(\w+):", "".join(re.findall(r"\{[^{]*\}$", entry.formula)))


def _as_line(entry: Entry) -> str:
    return f"  {entry.signature:40}  {textwrap.shorten(_summary(entry), 76, placeholder=' ...')}"


def _as_text(entry: Entry) -> str:
    lines = [entry.signature, *(f"  {line}" for line in textwrap.wrap(entry.means or entry.about, 100))]
    facts = {"formula": entry.formula, "if timed": entry.timed, "warm-up": entry.ready}
    facts |= {"example": entry.example, "also": ", ".join(entry.names[1:])}
    for label, text in facts.items():
        lines += [f"  {label * (not index):9} {line}" for index, line in enumerate(text.splitlines())]
    return "\n".join(lines)


def _as_snippet(entry: Entry) -> dict[str, str | list[str]]:
    """Each parameter before a * is a place to type in, and a default is filled in."""
    parameters = re.findall(r"(\w+=)?([^, ]+)", re.sub(r"^\w+\(?|\*,.*|\*|\)$", "", entry.signature))
    places = (f"{key}${{{place}:{text}}}" for place, (key, text) in enumerate(parameters, 1))
    body = f"{entry.name}({', '.join(places)})" if entry.is_function else entry.name
    return {"scope": "toml,python", "prefix": entry.names, "body": body, "description": _summary(entry)}


def _page(groups: Groups) -> Iterator[str]:
    yield _PAGE_HEAD
    links = (f"[{group}](#{group.lower().replace(':', '').replace(' ', '-')})" for group in groups)
    yield textwrap.fill(f"Subjects: {', '.join(links)}.", 120, break_on_hyphens=False)
    for group, entries in groups.items():
        yield f"## {group}"
        if entries[0].is_talib:
            yield "\n".join(["| Function | Gives | Warm-up |", "|---|---|---|", *map(_as_row, entries)])
        else:
            yield from map(_as_markdown, entries)


def _as_row(entry: Entry) -> str:
    outputs = ", ".join(f"`.{name}`" for name in _outputs(entry))
    return f"| `{entry.signature}` | {f'{entry.about} {outputs}'.strip()} | {entry.ready} |"


def _as_markdown(entry: Entry) -> str:
    formula = f"{entry.formula}\n# with a duration:\n{entry.timed}" if entry.timed else entry.formula
    others = ", ".join(f"`{name}`" for name in entry.names[1:])
    facts = f"Warm-up: {entry.ready}. Example: `{entry.example}`." + (others and f" Also called {others}.")
    parts = [
        f"### `{entry.signature}`",
        f"{entry.means or entry.about} {facts if entry.is_function else ''}".strip(),
        formula and f"```python\n{formula}\n```",
    ]
    return "\n\n".join(filter(None, parts))
