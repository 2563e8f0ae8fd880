"""Decoding of files that editors and spreadsheets save, CSV output without formulas, and lists of names in messages."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterable
from functools import cache

from hoplite_core.errors import HopliteError

logger = logging.getLogger(__name__)

_UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
# Excel's plain CSV uses the code page of the system's language: on Windows, on a Mac, or in its MS-DOS variant.
_CODE_PAGES = (
    *(f"cp{number}" for number in (874, 932, 949, *range(1250, 1259))),
    *("gb18030", "big5hkscs", "mac-roman", "cp850", "cp866"),
)
_WORD = re.compile(rb"[@-\xff]+")  # no byte of a double-byte character is below "@"
_UTF8_HINT = "Save it again as UTF-8, which Excel calls CSV UTF-8."

# A spreadsheet that expects another delimiter starts a cell after any of these, even inside quotes.
_CELL_START = r"((?:^|[,;\t\r\n])\s*)"
# A formula that already starts with apostrophes gets one more, so that the escaping is reversible.
_FORMULA_START = r"""(?='*[=+\-@"\uff1d\uff0b\uff0d\uff20])"""
_UNESCAPED_FORMULA = re.compile(_CELL_START + _FORMULA_START)
_ESCAPED_FORMULA = re.compile(_CELL_START + "'" + _FORMULA_START)


def decode_unicode(content: bytes, location: object) -> str:
    """Decode UTF-8 or UTF-16 `content` and normalize its newlines.

    This is for files that a program wrote, such as JSON, and that an editor or a shell may have saved again.

    Raises:
        HopliteError: `content` has another encoding. The message names `location`.
    """
    try:
        return _normalize_newlines(content.decode(json.detect_encoding(content)))
    except UnicodeDecodeError:
        raise HopliteError(f"{location} is not text in UTF-8 or UTF-16. Save the file as UTF-8.") from None


def decode_text(content: bytes, location: object) -> str:
    """Decode `content` with the encoding that chardet detects, and normalize its newlines.

    A legacy code page can be misdetected, so its use is logged as a warning, once for each `location`.

    Raises:
        HopliteError: `content` has no supported encoding. The message names `location`.
    """
    import chardet  # slow to import

    words = _extract_unique_words(content)
    detected = chardet.detect(
        words,
        max_bytes=len(words) + 1,
        compat_names=False,
        include_encodings=_UNICODE_ENCODINGS + _CODE_PAGES,
        no_match_encoding=None,
    )
    encoding = detected["encoding"] or "utf-8"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        raise HopliteError(f"{location} is not text in UTF-8, UTF-16 or a Windows code page. {_UTF8_HINT}") from None
    if encoding in _CODE_PAGES:
        _warn_about_code_page(str(location), encoding)
    return _normalize_newlines(text)


def encode_csv(rows: Iterable[Iterable[str]]) -> bytes:
    """Encode `rows` as CSV, with an apostrophe before any text that a spreadsheet would evaluate as a formula.

    The encoding is UTF-8 with a byte order mark, which Excel requires to detect it.
    """
    text = io.StringIO()
    csv.writer(text).writerows([_UNESCAPED_FORMULA.sub(r"\1'", cell) for cell in row] for row in rows)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def unescape_csv_cell(cell: str) -> str:
    """Remove the apostrophes that `encode_csv` added to `cell`."""
    return _ESCAPED_FORMULA.sub(r"\1", cell)


def format_sorted_names(names: Iterable[str], max_count: int = 5) -> str:
    """Join the first `max_count` distinct names in sorted order, and count the rest."""
    ordered = sorted(set(names))
    suffix = f" and {len(ordered) - max_count:,} more" if len(ordered) > max_count else ""
    return ", ".join(ordered[:max_count]) + suffix


def _extract_unique_words(content: bytes) -> bytes:
    """Return the unique words in `content`, non-ASCII words first.

    chardet scores only the first 16 KiB, and the repeated paths and delimiters of a table skew its statistics.
    """
    if content.isascii() or b"\0" in content:  # UTF-16 cannot be split bytewise
        return content
    words = dict.fromkeys(match[0] for match in _WORD.finditer(content))
    return b" ".join(sorted(words, key=bytes.isascii))


@cache
def _warn_about_code_page(location: str, encoding: str) -> None:
    logger.warning("%s is not Unicode and was decoded as %s, which may be wrong. %s", location, encoding, _UTF8_HINT)


def _normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
