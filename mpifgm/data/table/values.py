"""A column of cells as numbers, words or moments in time."""

import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from mpifgm.data import keys
from mpifgm.data.base import key_of

MISSING = ("", "na", "n/a", "nan", "null", "none", "?", "-", "#n/a")
DAY = 86_400
# Wider than what is parsed, so that "12%" is reported instead of being taken for a category.
_NUMBER_LIKE = re.compile(r"[(+\-−]?[$€£]? ?[+\-−]?[.,]?\d[\d.,'’ \u00a0\u202f\u2009]*([eE][+\-]?\d+)? ?[%$€£]?\)?-?")
_DOTTED = re.compile(r"\d+(\.\d+){2,}")  # an address or a version, unless it is in thousands
_IN_THOUSANDS = re.compile(r"\d{1,3}(\.\d{3})+")
_PLAIN = r"^[+\-]?(\d+\.?\d*|\.\d+)([eE][+\-]?\d+)?$"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?(?: ?(?:z|utc|gmt|[+\-]\d\d:?\d\d))?"
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? "
_NTH = r"\d{1,2}(?:st|nd|rd|th|\.)?"
# These shapes leave no doubt about which number is the year. pandas reads the dates.
_DAYS = (
    r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|[12]\d{3}-[01]\d|\d{1,2}[-/.]\d{1,2}[-/.]\d{4}|\d{1,2}/\d{1,2}/\d\d"
    rf"|\d\d\.[01]\d\.\d\d|{_NTH}[ /-]?{_MONTH},?[ /-]?(?:\d\d){{1,2}}|{_MONTH}[ -](?:{_NTH},?[ -])?\d{{4}}"
    rf"|\d{{4}}[ -]{_MONTH}[ -]\d{{1,2}}|{_MONTH} +\d{{1,2}} {_TIME} \d{{4}}"
)
_DATE = re.compile(rf"(?:{_WEEKDAY})?(?:{_DAYS})(?:,?(?: at |[ t]){_TIME})?|{_TIME}", re.IGNORECASE)
_NO_SUCH_MONTH = r"^(?:\d{4}[-/.])?(?:1[3-9]|[2-9]\d)[-/.]\d"  # pandas would swap the day and the month.
MAY_BE_A_DATE = re.compile(
    rf"(?i)(?:\w+,? )?(?:\d\d?[-./] ?\d\d?[-./] ?\d\d(?:\d\d)?|\d\d?\.? (?:de )?[^\W\d]{{3,}}\.? (?:de )?[12]\d{{3}}"
    rf"|\d\d?[ -]{_MONTH}|{_MONTH}[ -]\d\d?|[12]\d{{3}}[^\x00-\x7f] ?\d\d?\S.*)(?: .*)?"
)
NAMED_LIKE_AN_ID = re.compile(r"(?i:^(.*[ _.-])?id$)|[a-z]I[dD]$")
_DAY_AND_MONTH = r"^(?:[A-Za-z]+\.?,? )?(?P<first>\d{1,2})(?P<mark>[-/.])(?P<second>\d{1,2})[-/.]"
_SPACED = r"^\s*[+\-]?\d{1,3}([ \x{a0}\x{202f}\x{2009}'’]\d{3})+([.,]\d*)?\s*$"
_WHOLE = re.compile(r"([+\-]?\d+)[.,]0+")


def looks_like_a_number(cell: str) -> bool:
    return bool(_NUMBER_LIKE.fullmatch(cell) and (not _DOTTED.fullmatch(cell) or _IN_THOUSANDS.fullmatch(cell)))


def counts_rows(values: np.ndarray, is_named_so: bool) -> bool:
    """A quantity in whole numbers would repeat, where its values lie this close together."""
    if len(values) <= 10 or (values % 1).any() or np.abs(values).max() > 2**53:
        return False
    if (np.diff(values) == 1).mean() > 0.99:  # It may start again, where files have been joined.
        return True
    gaps = np.diff(np.sort(values)).astype(np.int64)
    return bool(gaps.all()) and (is_named_so or len(values) ** 2 > 10 * gaps.sum() / np.gcd.reduce(gaps))


def looks_like_a_date(cell: str) -> bool:
    return bool(_DATE.fullmatch(cell))


def without_zero_decimals(text: str) -> str:
    """Programs write 101 as 101.0 once its column has an empty cell."""
    return match[1] if (match := _WHOLE.fullmatch(text)) else text


def category_key(text: str) -> str:
    return without_zero_decimals(key_of(text))


class Words(NamedTuple):
    """Each distinct cell once, so that Python's work follows their number and not the rows'."""

    distinct: list[str]
    codes: np.ndarray

    @staticmethod
    def of(column: pa.Array) -> "Words":
        if pa.types.is_nested(column.type) or pa.types.is_null(column.type):
            column = pa.array([None if value is None else str(value) for value in column.to_pylist()], pa.string())
        plain = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        coded = compute.dictionary_encode(plain, null_encoding="encode")
        distinct = ["" if value is None else str(value).strip() for value in coded.dictionary.to_pylist()]
        return Words(distinct, coded.indices.to_numpy())

    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.distinct))

    def mapped(self, values: list[int] | list[bool] | np.ndarray) -> np.ndarray:
        """`values` has one for each distinct cell."""
        return np.asarray(values)[self.codes]


def word_keys(column: pa.Array) -> np.ndarray:
    """A hash of what `category_key` would give, for columns with too many words to call it on each."""
    coded = compute.dictionary_encode(_as_text(column))
    words = compute.utf8_lower(compute.utf8_normalize(coded.dictionary, "NFKC"))
    words = compute.replace_substring_regex(words, r"\s+|[.,]0+\s*$", "")
    hashes = np.where(_is_missing(words), np.uint64(0), keys.of_texts(words.to_numpy(zero_copy_only=False)))
    return hashes[coded.indices.to_numpy()]


class Parsed(NamedTuple):
    values: np.ndarray  # NaN where a cell is empty, or odd
    odd: np.ndarray  # the rows whose cells are something else
    is_plain: bool = False  # pyarrow's own parser takes every cell as it stands


def shows_grouping(cell: str, decimal: str) -> bool:
    """Whether the other mark can only group thousands in this cell, as it comes twice or before the decimal mark."""
    other, mark = re.escape("," if decimal == "." else "."), re.escape(decimal)
    grouped = rf"[+\-]?[1-9]\d{{0,2}}{other}\d{{3}}(({other}\d{{3}})+|({other}\d{{3}})*{mark}\d+)"
    return bool(re.fullmatch(grouped, cell))


def numbers(column: pa.Array, decimal: str, grouped: bool) -> Parsed:
    """With `grouped`, the other mark may group thousands. Spaces and apostrophes always may."""
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return Parsed(values, np.flatnonzero(np.isinf(values)))
    text = _as_text(column)
    if grouped:
        other = "," if decimal == "." else "."
        in_thousands = rf"^\s*[+\-]?[1-9]\d{{0,2}}(\{other}\d{{3}})+(\{decimal}\d*)?\s*$"
        is_grouped = compute.match_substring_regex(text, in_thousands)
        text = compute.if_else(is_grouped, compute.replace_substring(text, other, ""), text)
    if decimal == ",":
        text = compute.replace_substring(compute.replace_substring(text, ".", "!"), ",", ".")
    # The first try is a clean column's, and by far the quickest.
    if compute.min(compute.binary_length(text)).as_py() and _begins_plainly(text):
        try:
            values = text.cast(pa.float64()).to_numpy()
            return Parsed(values, np.flatnonzero(np.isinf(values)), decimal == "." and not grouped)
        except pa.ArrowInvalid:
            pass
    text = compute.utf8_trim_whitespace(text)
    if compute.any(spaced := compute.match_substring_regex(text, _SPACED)).as_py():
        text = compute.if_else(spaced, compute.replace_substring_regex(text, r"[^\d.,+\-]", ""), text)
    plain = compute.match_substring_regex(text, _PLAIN)
    values = compute.if_else(plain, text, None).cast(pa.float64()).to_numpy(zero_copy_only=False)
    rest = np.flatnonzero(np.isnan(values))
    return Parsed(values, np.union1d(rest[~_is_missing(text.take(rest))], np.flatnonzero(np.isinf(values))))


def moments_in_time(column: pa.Array, day_first: bool) -> Parsed:
    """Seconds since 1970, by the clock of the place. A bare time of day is on that first day."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        column = compute.local_timestamp(column) if getattr(column.type, "tz", None) else column
        stamps = pd.Series(column.cast(pa.timestamp("us"), safe=False).to_numpy(zero_copy_only=False))
        return Parsed(_seconds(stamps), np.arange(0))
    text = compute.utf8_trim_whitespace(_as_text(column))
    is_date = compute.match_substring_regex(text, f"^(?:{_DATE.pattern})$", ignore_case=True)
    local = compute.replace_substring_regex(text, r"(?i)(:\d\d(?:\.\d+)?) ?(?:z|utc|gmt|[+\-]\d\d:?\d\d)$", r"\1")
    local = compute.replace_substring_regex(local, f"(?i)^{_WEEKDAY}", "")
    local = compute.replace_substring_regex(local, r"^(\d{1,2}:)", r"1970-01-01 \1")
    if day_first:  # pandas takes an order only as a hint, so it is given the month first
        local = compute.replace_substring_regex(local, r"^(\d{1,2})[-/.](\d{1,2})[-/.]", r"\2/\1/")
    is_date = compute.and_not(is_date, compute.match_substring_regex(local, _NO_SUCH_MONTH))
    cells = compute.if_else(is_date, local, None).to_pandas()
    with warnings.catch_warnings(action="ignore"):
        stamps = pd.to_datetime(cells, errors="coerce")
        if (unlike := stamps.isna() & cells.notna()).any():  # unlike the first in form
            stamps = stamps.mask(unlike, pd.to_datetime(cells[unlike], errors="coerce", format="mixed"))
    values = _seconds(stamps)
    rest = np.flatnonzero(np.isnan(values))
    return Parsed(values, rest[~_is_missing(text.take(rest))])


def day_orders(column: pa.Array) -> set[bool | None]:
    """Whether the day comes first: True or False where a date shows it, and None where one could be either."""
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return set()
    parts = compute.extract_regex(compute.utf8_trim_whitespace(column), _DAY_AND_MONTH).drop_null()
    first, second = (parts.field(name).cast(pa.int64()).to_numpy() for name in ("first", "second"))
    dotted = compute.equal(parts.field("mark"), ".").to_numpy(zero_copy_only=False)
    found = {True: (first > 12) | (dotted & (second <= 12)), False: second > 12, None: first != second}
    return {order for order, rows in found.items() if rows.any()}


def _seconds(stamps: pd.Series) -> np.ndarray:
    return (stamps - pd.Timestamp(0).as_unit("s")).dt.total_seconds().to_numpy(np.float64)


def _as_text(column: pa.Array) -> pa.Array:
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return column.fill_null("") if column.null_count else column
    words = Words.of(column)
    return pa.array(words.distinct, pa.string()).take(words.codes)


def _begins_plainly(text: pa.Array) -> bool:
    """A cast that fails is slow."""
    return bool(re.match(_PLAIN, text[0].as_py()))


def _is_missing(text: pa.Array) -> np.ndarray:
    return compute.is_in(compute.utf8_lower(text), pa.array(MISSING, text.type)).to_numpy(zero_copy_only=False)
