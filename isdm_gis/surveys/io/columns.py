"""A raw table, and the parsing of its columns as numbers, labels, dates and times."""

import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from isdm_gis.core.errors import InputError, suggest_names
from isdm_gis.core.parallel import map_threads
from isdm_gis.core.progress import emit_notice
from isdm_gis.geo.nodata import NodataRule
from isdm_gis.geo.points import Points

TEXT = pd.StringDtype("pyarrow", na_value=np.nan)
BLANKS = ("", "NA", "N/A", "n/a", "na", "NaN", "nan", "NULL", "null", "#N/A", "-", "–", ".")
TRUTHS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
DETECTED = {**TRUTHS, "present": 1, "absent": 0}
# X is how birders write "present, not counted".
COUNTED = {**DETECTED, "x": 1}
WIDE_ROW = "_wide_row"
# 41.0 is how software writes the class 41.
ZERO_DECIMALS = r"^(-?\d+)\.0$"
TIME_ZONE = r"(:\d\d(?:\.\d+)?) ?(?:Z|UTC|GMT|(?:UTC|GMT)?([+-])(\d\d?):?(\d\d)?)$"
TIME_RANGE = r"\d\d?:\d\d ?-\d\d:\d\d"


def normalize_name(name: object) -> str:
    """A name without the differences that people do not mean: case, spacing, accents' encoding."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).replace("’", "'").casefold().split())


def find_column(table: pd.DataFrame, name: str) -> str | None:
    """The column called `name`, or else the one that differs only in case, spaces or _."""
    if name in table.columns:
        return name
    for simplify in (normalize_name, lambda text: re.sub(r"^'|[ _.-]", "", normalize_name(text))):
        expected = simplify(name)
        matches = [column for column in table.columns if simplify(column) == expected]
        if len(matches) > 1:
            raise InputError(
                f"'{name}' could be the column '{matches[0]}' or '{matches[1]}'. Rename one of "
                "them."
            )
        if matches:
            return matches[0]
    return None


def downcast_integers(numbers: np.ndarray) -> np.ndarray | pd.arrays.IntegerArray:
    blank = np.isnan(numbers)
    filled = np.where(blank, 0, numbers)
    if not ((filled == np.floor(filled)) & (np.abs(filled) < 2**53)).all():
        return numbers
    integers = filled.astype(np.int32 if np.abs(filled).max(initial=0) < 2**31 else np.int64)
    return pd.arrays.IntegerArray(integers, blank) if blank.any() else integers


def would_merge_labels(labels: Iterable[str]) -> bool:
    """Whether two labels, such as 1.1 and 1.10, are equal as numbers of ten significant digits."""
    text = pd.Series(list(labels), dtype=TEXT).str.replace(ZERO_DECIMALS, r"\1", regex=True)
    numbers = pd.to_numeric(text.drop_duplicates().str.replace(",", "."), errors="coerce").dropna()
    return bool(numbers.map("{:.10g}".format).duplicated().any())


def filter_rows(table: pd.DataFrame, mask: np.ndarray) -> pd.DataFrame:
    """The marked rows. `table[marked]` would first copy each Arrow column whole."""
    rows = np.flatnonzero(mask)

    def take(array: Any) -> Any:
        return array[mask if isinstance(array, pd.arrays.ArrowExtensionArray) else rows]

    columns = map_threads(take, [column.array for _, column in table.items()])
    taken = pd.DataFrame(dict(enumerate(columns)), table.index[rows], copy=False)
    return taken.set_axis(table.columns, axis=1)


@dataclass(frozen=True)
class RawTable:
    """The cells of one file. The index is each row's line, row or feature number in that file.

    `decimal`, `semicolons` and `is_below_thousand` are what is known of how to read "1,234".
    `wide` is the table that the rows were expanded from; it supplies the columns that `data`
    lacks. `check_missing_codes` enables `validate_missing_codes`.
    """

    data: pd.DataFrame
    path: Path
    row_unit: str = "line"
    geometry: Points | None = None
    decimal: str | None = None
    semicolons: bool = False
    missing: tuple[str, ...] = ()
    is_below_thousand: bool = False
    check_missing_codes: bool = False
    wide: RawTable | None = None

    def __len__(self) -> int:
        return len(self.data)

    def take(self, rows: np.ndarray) -> RawTable:
        """The rows at these positions, or those that this mask marks."""
        geometry = None if self.geometry is None else self.geometry[rows]
        cells = filter_rows(self.data, rows) if rows.dtype == bool else self.data.iloc[rows]
        return replace(self, data=cells, geometry=geometry)

    def with_columns(self, columns: Mapping[str, Any]) -> RawTable:
        """Add columns of one value a row, in place of any that go by their names."""
        replaced = [matches for name in columns if (matches := find_column(self.data, name))]
        arrays = {name: getattr(values, "array", values) for name, values in columns.items()}
        return replace(self, data=self.data.drop(columns=replaced).assign(**arrays))

    def locate(self, position: int | np.integer) -> str:
        return f"{self.path.name}, {self.row_unit} {self.data.index[position]}"

    def find(self, *names: str) -> str | None:
        """The column that goes by the first of these names that the table has."""
        tables = [self.data] if self.wide is None else [self.data, self.wide.data]
        matches = (find_column(table, name) for name in names for table in tables)
        return next(filter(None, matches), None)

    def column(self, name: str) -> pd.Series:
        matches = self.find(name)
        if matches is None:
            raise InputError(
                f"{self.path.name} has no column '{name}'. "
                + suggest_names(name, map(str, self.data.columns))
            )
        if self.wide is not None and matches not in self.data:
            return self.wide.column(matches).iloc[self.data[WIDE_ROW].to_numpy()]
        column = self.data[matches]
        if isinstance(column, pd.DataFrame):
            raise InputError(f"{self.path.name} has two columns called '{matches}'. Rename one.")
        return column

    def raise_for_rows(self, invalid: Any, name: str, rule: str) -> None:
        """Raise for the first row that `wrong` marks, showing its value in the column `name`."""
        positions = np.flatnonzero(invalid)
        if len(positions):
            value = self.column(name).iloc[positions[0]]
            shown = "blank" if pd.isna(value) or value == "" else f"'{value}'"
            others = f" (and {len(positions) - 1:,} more like it)" if len(positions) > 1 else ""
            raise InputError(f"{self.locate(positions[0])}: {name} is {shown}{others}. {rule}")

    @property
    def dates(self) -> pd.DatetimeIndex | None:
        """The surveys' days, where a reader has worked them out."""
        column = self.data.get("date")
        return pd.DatetimeIndex(column) if pd.api.types.is_datetime64_dtype(column) else None

    def blank(self, name: str) -> np.ndarray:
        column = self.column(name)
        is_text = column.dtype.kind == "O" and column.dtype != "category"
        blank = (self.text(name) if is_text else column).isna().to_numpy()
        return blank | self.text(name).isna().to_numpy() if self.missing else blank

    def text(self, name: str) -> pd.Series:
        """A column as trimmed text, NaN where it is blank."""
        text = self.column(name).astype(TEXT).str.strip()
        return text.mask(text.isin([*BLANKS, *self.missing]))

    def labels(self, name: str) -> pd.Series:
        """A column as text, with one spelling for labels that `normalize_name` equates."""
        text = self.text(name)
        distinct = pc.unique(pa.array(text))
        if pc.all(pc.ascii_is_printable(distinct)).as_py():
            # Millions of identifiers are checked in Arrow, without a Python call each.
            simplified = pc.ascii_lower(pc.replace_substring(distinct, " ", ""))
            if len(pc.unique(simplified)) == len(distinct):
                return text
        counts = text.value_counts().sort_index().sort_values(ascending=False, kind="stable")
        spellings = counts.index.to_series()
        typical = spellings.groupby(spellings.map(normalize_name).to_numpy()).transform("first")
        if (typical == spellings).all():
            return text
        other = spellings[typical != spellings].iloc[0]
        emit_notice(
            f"{self.path.name}: in {name}, spellings such as '{other}' count as '{typical[other]}'."
        )
        return text.map(typical)

    def class_labels(self, name: str) -> pd.Series:
        """A column of numeric-looking classes as text."""
        return self.labels(name).str.replace(ZERO_DECIMALS, r"\1", regex=True)

    def hash_rows(self, names: Iterable[str]) -> np.ndarray:
        """A 64-bit hash of each row's text in these columns, ignoring case."""
        import polars as pl

        columns = {name: pa.array(self.text(name).str.lower()) for name in names}
        return pl.DataFrame(columns).hash_rows().to_numpy()

    def read_integers(self, *names: str) -> np.ndarray:
        """A column of numeric codes, whatever their padding, under any of these names."""
        name = self.find(*names) or names[0]
        numbers = self.numbers(name)
        self.raise_for_rows(~(numbers >= 0) | (numbers % 1 > 0), name, "It must be a whole number.")
        return numbers.astype(np.int64)

    def numbers(self, name: str, words: Mapping[str, float] = TRUTHS) -> np.ndarray:
        """A column as float64, NaN where it is blank. Other text than `words` is refused."""
        numbers, invalid = self._parse(name, words)
        self._raise_for_non_numeric(name, invalid)
        return numbers

    def values(self, name: str) -> pd.Series:
        """A column as numbers if most of it is numbers, and otherwise as text."""
        column = self.column(name)
        if pd.api.types.is_datetime64_any_dtype(column):
            return column
        numbers, invalid = self._parse(name, {"true": 1, "false": 0})
        if invalid.sum() > np.isfinite(numbers).sum():
            invalid_values = self.text(name)[invalid]
            if not invalid_values.str.fullmatch(r"[\d.,' -]*\d[.,]\d+").all():
                return self.labels(name)
        self._raise_for_non_numeric(name, invalid)
        self.validate_missing_codes(name, numbers)
        return pd.Series(numbers, column.index)

    def validate_missing_codes(
        self, name: str, numbers: np.ndarray, used: np.ndarray | bool = True
    ) -> None:
        """Refuse an undeclared no-data code such as -999 in the `used` rows, as rasters do."""
        if not self.check_missing_codes:
            return
        if (code := NodataRule().filler_among(numbers[np.isfinite(numbers)])) is not None:
            self.raise_for_rows(
                (numbers == code) & used,
                name,
                "That looks like a code for no data. Blank it, or set missing = "
                f"[{code:.10g}] in the source; set missing = [] if every value is real.",
            )

    def codes(self, names: Iterable[str]) -> np.ndarray:
        """Rows numbered by their labels in these columns, in sorted order; -1 for any blank."""
        labels = pd.DataFrame({name: self.labels(name).array for name in names})
        return labels.groupby(list(labels)).ngroup().fillna(-1).to_numpy(np.int64)

    def _raise_for_non_numeric(self, name: str, invalid: np.ndarray) -> None:
        self.raise_for_rows(
            invalid,
            name,
            "The column must hold plain numbers. Correct the value or, if it means no data, "
            "blank it or list it under the key 'missing'.",
        )

    def _parse(self, name: str, words: Mapping[str, float]) -> tuple[np.ndarray, np.ndarray]:
        """The numbers in a column, and where it holds something else."""
        column = self.column(name)
        if pd.api.types.is_numeric_dtype(column):
            numbers = np.asarray(column.astype(float))
        elif (normalized := self._cast_numbers(column)) is not None:
            numbers = normalized
        else:
            codes, text = pd.factorize(self.text(name))
            spelled = pd.Series(text).str.lower().replace({k: str(v) for k, v in words.items()})
            distinct = self._normalize_decimals(name, spelled, codes)
            parsed = pd.to_numeric(distinct, errors="coerce").to_numpy(float, na_value=np.nan)
            numbers = np.append(np.where(np.isnan(parsed), np.inf, parsed), np.nan)[codes]
        if self.missing:
            numbers = np.where(
                np.isin(numbers, pd.to_numeric(self.missing, errors="coerce")), np.nan, numbers
            )
        invalid = np.isinf(numbers)
        return np.where(invalid, np.nan, numbers) if invalid.any() else numbers, invalid

    def _cast_numbers(self, column: pd.Series) -> np.ndarray | None:
        if self.decimal == "," or self.semicolons:
            return None
        try:
            return pc.cast(pa.array(column.astype(TEXT)), pa.float64()).to_numpy(False)
        except pa.ArrowInvalid:
            return None

    def _normalize_decimals(self, name: str, text: pd.Series, codes: np.ndarray) -> pd.Series:
        """Either mark sets decimals apart, except where it could as well set thousands apart."""
        text = text.str.normalize("NFKC").str.replace("−", "-")
        has_commas = text.str.contains(",", regex=False).any()
        for thousands, mark in ((",", "."), (".", ","), (" ", ".,"), ("'", ".,")):
            optional = "?" if self.decimal == mark or len(mark) > 1 else ""
            grouped = text.str.fullmatch(rf"{_grouped(thousands)}([{mark}]\d+){optional}")
            text = text.mask(grouped, text.str.replace(thousands, ""))
        for mark in ",." if self.semicolons or has_commas else "":
            ambiguous = text.str.fullmatch(_grouped(mark))
            resolve_ties = self.decimal or self.is_below_thousand
            if (
                not resolve_ties
                and ambiguous.any()
                and ambiguous.equals(text.str.contains(mark, regex=False))
            ):
                self.raise_for_rows(
                    np.append(ambiguous, False)[codes],
                    name,
                    f"The '{mark}' could mark decimals or thousands. Set the key 'decimal' to "
                    '"," or ".", or save the file without thousands separators.',
                )
        return text.str.replace(",", ".")


def _grouped(mark: str) -> str:
    """The pattern of a whole number whose thousands are set apart."""
    return rf"[+-]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+"


def make_calendar_columns(dates: Any) -> dict[str, Any]:
    """`date`, `year` and `day` of the year."""
    days = pd.DatetimeIndex(dates).normalize()
    return {"date": days, "year": days.year.to_numpy(), "day": days.day_of_year.to_numpy()}


def extract_hours(moments: Any) -> np.ndarray:
    moments = pd.DatetimeIndex(moments)
    return ((moments - moments.normalize()) / pd.Timedelta(hours=1)).to_numpy()


def convert_hhmm_to_hours(clock: np.ndarray) -> np.ndarray:
    """520 as 5.33; NaN for a number that is no time of day."""
    hours, minutes = np.divmod(clock, 100)
    valid = (hours >= 0) & (hours < 24) & (minutes < 60) & (minutes % 1 == 0)
    return np.where(valid, hours + minutes / 60, np.nan)


def read_dates(raw: RawTable, name: str, date_format: str | None = None) -> pd.DatetimeIndex:
    """A column of dates in one format. Dates that could be read two ways are refused."""
    codes, text = _factorize_timestamps(raw, name)
    date_format = date_format and re.sub(r" ?(%[zZ]|Z)$", "", date_format)
    # pandas would take a bare year or month for its first day, and 2024-06-05 for 6 May.
    full = text.where(text.str.fullmatch(r"\d{8}\b.*|\w+\W+\w+\W+\w.*") | bool(date_format))
    year_first = text.str.match(r"\d{4}").all()
    with warnings.catch_warnings(action="ignore"), _wrap_format_errors(date_format):
        surveys = [
            pd.to_datetime(
                full,
                format=date_format or ("mixed" if year_first else None),
                dayfirst=day_first and not year_first,
                errors="coerce",
            )
            for day_first in (False, True)
        ]
    best, other = sorted(surveys, key=lambda dates: dates.isna().sum())
    raw.raise_for_rows(
        np.append(best.isna(), False)[codes],
        name,
        "That is not a date, or not written like the others. Write dates as 2024-06-30, or give "
        'their format with the key date_format, such as "%d/%m/%y".',
    )
    raw.raise_for_rows(
        np.append((other != best) & other.notna().all(), False)[codes],
        name,
        "The day or the month could come first. Say which with the key date_format: "
        '"%d/%m/%Y" or "%m/%d/%Y".',
    )
    guessed_century = (best > pd.Timestamp.now()) & ~text.str.contains(r"\d{4}")
    raw.raise_for_rows(
        np.append(guessed_century | (best.year < 1000), False)[codes],
        name,
        "Its year is not clear. Write years with four digits.",
    )
    return best.take(codes, fill_value=pd.NaT)


def read_times(raw: RawTable, name: str) -> np.ndarray:
    """A column of clock times, of HHMM or of decimal hours, as hours after midnight."""
    codes, text = _factorize_timestamps(raw, name)
    rule = "Write times as 05:30."
    clocks = text.str.contains(r"[:hH]")
    if clocks.any():
        moments = pd.to_datetime(text.where(clocks), format="mixed", errors="coerce")
        hours = np.append(extract_hours(moments), np.nan)[codes]
    else:
        numbers = raw.numbers(name)
        if 0 < np.nanmax(numbers, initial=0) < 1:
            raw.raise_for_rows(
                numbers > 0, name, f"It may be a spreadsheet's share of a day. {rule}"
            )
        if text.str.fullmatch(r"\d+[.,][0-5]\d").all():
            doubt = f"Its decimals may be minutes or parts of an hour. {rule}"
            raw.raise_for_rows(numbers % 0.25 > 0, name, doubt)
        hours = convert_hhmm_to_hours(numbers) if text.str.match(r"\d{3}").any() else numbers
    raw.raise_for_rows(
        (codes >= 0) & ~((hours >= 0) & (hours <= 24)), name, f"That is not a time of day. {rule}"
    )
    return hours


def read_utc_offsets(raw: RawTable, name: str) -> np.ndarray:
    """Each value's UTC offset in hours, NaN where it has none. The readers above ignore it."""
    codes, text = pd.factorize(raw.text(name))
    parts = text.str.extract(TIME_ZONE)
    hours = parts[2].astype(float).fillna(0) + parts[3].astype(float).fillna(0) / 60
    has_offset = parts[0].notna() & ~text.str.fullmatch(TIME_RANGE)
    return np.append(hours.mask(parts[1] == "-", -hours).where(has_offset), np.nan)[codes]


def _factorize_timestamps(raw: RawTable, name: str) -> tuple[np.ndarray, pd.Index]:
    codes, text = pd.factorize(raw.text(name))
    return codes, text.str.replace(TIME_ZONE, r"\1", regex=True)


@contextmanager
def _wrap_format_errors(date_format: str | None) -> Iterator[None]:
    try:
        yield
    except (ValueError, re.error) as error:
        raise InputError(
            f"the dates cannot be read with date_format = {date_format!r}: {error}. Give a format "
            'such as "%d/%m/%Y".'
        ) from None
