"""LOBSTER's pairs of files: messages, and row for row the book that each has left."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from warptape.connectors.files.file_symbols import without_extensions
from warptape.connectors.files.text import TextFile

Item = TypeVar("Item")


def book_file_of(messages: TextFile) -> TextFile | None:
    wanted = _book_name(messages.path)
    return next(messages.neighbours(lambda path: without_extensions(str(path)) == wanted), None)


def without_book_files(
    items: Sequence[Item], path_of: Callable[[Item], Any] = lambda item: item
) -> list[Item]:
    """A book is read with its messages, and is no input of its own."""
    paths = [Path(path) if isinstance(path, str | os.PathLike) else Path() for path in map(path_of, items)]
    books = set(map(_book_name, paths))
    return [
        item for item, path in zip(items, paths, strict=True) if without_extensions(str(path)) not in books
    ]


def _book_name(messages: Path) -> str | None:
    before, mark, after = without_extensions(messages.name).rpartition("_message_")
    return str(messages.with_name(f"{before}_orderbook_{after}")) if mark and after.isdigit() else None
