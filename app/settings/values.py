"""The kinds of value that sections are made of."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict
from pydantic_settings import NoDecode

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.bar_rules import read_bar_rule
from warptape.kernels.features.spec import as_written, bar_length_ns, duration_ns


class Section(BaseModel):
    """A table of the configuration."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, hide_input_in_errors=True)


class FileText(str):
    """Text from a configuration file, which remembers the folder that its paths start from."""

    folder: Path


def locate(text: Any) -> Any:
    """A path in a file is relative to that file; any other, to the working folder."""
    if not isinstance(text, str | Path):
        return text
    return (text.folder if isinstance(text, FileText) else Path()) / Path(text).expanduser()


def host_and_port(address: str) -> tuple[str, int]:
    """Split HOST:PORT. An IPv6 host is in brackets."""
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port is not None and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    raise ValueError("write HOST:PORT, with a port up to 65535")


def _read_length(read: Callable[[str], int], text: Any) -> int:
    try:
        return read(as_written(text))
    except WarptapeError as error:
        raise ValueError(str(error)) from None


def _split_at_commas(value: Any) -> Any:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def _above_zero(length_ns: int) -> int:
    if not length_ns:
        raise ValueError("the length must be above zero")
    return length_ns


def _read_bar(text: Any) -> int | str:
    try:
        rule = read_bar_rule(str(text))
    except WarptapeError as error:
        raise ValueError(str(error)) from None
    try:
        length_ns = 0 if rule else _read_length(bar_length_ns, text)
    except ValueError as error:
        raise ValueError(f"{error}; or months, trades, shares or dollars, as in '500 trades'") from None
    return str(rule) if rule else _above_zero(length_ns)


FilePath = Annotated[Path, BeforeValidator(locate)]
DurationNs = Annotated[int, BeforeValidator(partial(_read_length, duration_ns))]
"""Written as '30s', and held in nanoseconds."""
PositiveDurationNs = Annotated[DurationNs, AfterValidator(_above_zero)]
BarSetting = Annotated[int | str, BeforeValidator(_read_bar)]
"""A length in nanoseconds, or the text of a rule such as '500 trades'."""
Names = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_at_commas)]
"""A list, or one string with commas."""
