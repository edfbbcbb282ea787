"""Streaming the large, unquoted, tab-separated files of eBird and GBIF through Polars.

Tabs and line ends become bits of 64-bit words, which are searched with bitwise operations.

Polars reads fields by position and does not count them, so each block's lines are counted first.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import numpy as np
import polars as pl
import pyarrow as pa

from isdm_gis.core.errors import InputError
from isdm_gis.core.parallel import get_thread_count, make_slices
from isdm_gis.core.progress import emit_notice, track_progress
from isdm_gis.surveys.io.archives import Member, wrap_archive_errors
from isdm_gis.surveys.io.columns import TEXT, RawTable
from isdm_gis.surveys.table import Ledger

TAB, NEWLINE = b"\t\n"
BYTES_IN_CACHE = 1 << 19
ONE = np.uint64(1)
HASH_BITS = 16
LOWER_CASE = np.uint64(0x2020202020202020)
BLOCK_BYTES = 16 << 20
MAX_PENDING_BLOCKS = get_thread_count() + 2
MAX_LINE_BYTES = 4 << 20
# More malformed rows than both of these means a file that has been rewritten, not a few bad rows.
MAX_MALFORMED_ROWS, MAX_MALFORMED_FRACTION = 20, 0.1
MAX_LISTED_LINES = 100
ORIGINAL_FILE_HINT = "Use the file as it was downloaded; a spreadsheet changes it when saving."


@dataclass(frozen=True)
class UniformLines:
    """Lines of equally many fields. Line i is `content[starts[i]:starts[i + 1]]`."""

    content: np.ndarray
    starts: np.ndarray
    tabs: int
    tab_bits: np.ndarray

    @classmethod
    def from_bytes(cls, content: np.ndarray, tabs: int) -> Self | None:
        """None unless each line has exactly `tabs` tabs, and 64 bytes or so."""
        words = np.zeros((2, len(content) // 64 + 2), "<u8")
        for part in make_slices(len(content), BYTES_IN_CACHE):
            for bits, byte in zip(words.view(np.uint8), (TAB, NEWLINE), strict=True):
                packed = np.packbits(content[part] == byte, bitorder="little")
                bits[part.start // 8 :][: len(packed)] = packed
        at = np.flatnonzero(words[1] != 0)
        line_end = words[1].take(at)
        after = np.bitwise_count(words[0].take(at) & ~(line_end - ONE))
        before = np.cumsum(np.bitwise_count(words[0]), dtype=np.int32).take(at) - after
        if (np.bitwise_count(line_end) != 1).any() or (np.diff(before, prepend=0) != tabs).any():
            return None
        starts = np.append(0, at * 64 + np.bitwise_count(line_end - ONE) + 1)
        return cls(content, starts, tabs, words[0])

    def __len__(self) -> int:
        return len(self.starts) - 1

    def find_candidates(self, columns: Sequence[int], texts: Collection[str]) -> np.ndarray:
        """Mark every line with one of `texts` in one of `columns`, in any case, and a few more."""
        if max(columns) >= self.tabs or not all(text.isascii() for text in texts):
            return np.ones(len(self), bool)
        lengths = np.array([len(text) for text in texts])
        joined = np.frombuffer("".join([" " * 8, *texts]).encode(), np.uint8)
        requested = np.zeros(1 << HASH_BITS, bool)
        requested[_hash_suffixes(joined, 8 + np.cumsum(lengths), lengths)] = True

        mask, start = np.zeros(len(self), bool), self.starts[:-1]
        for column in range(max(columns) + 1):
            word, bit = start >> 6, (start & 63).view(np.uint64)
            ahead = self.tab_bits.take(word) >> bit | self.tab_bits[1:].take(word) << 64 - bit
            lost = ahead == 0  # the field is longer than a word can show
            length = np.bitwise_count(~ahead & (ahead - ONE)) * ~lost
            end = start + length
            mask |= lost
            if column in columns:
                mask |= requested.take(_hash_suffixes(self.content, end, length)) | (end < 8)
            start = end + ~lost
        return mask

    def take(self, lines: np.ndarray) -> bytes:
        buffers = [None, pa.py_buffer(self.starts), pa.py_buffer(self.content)]
        taken = pa.Array.from_buffers(pa.large_binary(), len(self), buffers).take(lines)
        return taken.buffers()[2][: taken.total_values_length].to_pybytes()


def _hash_suffixes(content: np.ndarray, ends: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Of the texts that end at `ends`, from their lengths and last eight bytes."""
    lengths = lengths.astype(np.uint64)
    words = np.ndarray(len(content) - 7, "<u8", content, strides=1)
    last = (words[ends - 8] | LOWER_CASE) >> 8 * (8 - np.minimum(lengths, 8))
    mixed = (last + lengths) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(64 - HASH_BITS)).view(np.int64)


@dataclass(frozen=True)
class Field:
    """A column by its possible headers. `parse` yields null for text that cannot belong there."""

    headers: tuple[str, ...]
    parse: Callable[[pl.Expr], pl.Expr] = lambda text: text
    may_be_blank: bool = True
    may_be_absent: bool = False


def number(text: pl.Expr) -> pl.Expr:
    value = text.cast(pl.Float64, strict=False)
    return pl.when(value.is_finite()).then(value)


def label(text: pl.Expr) -> pl.Expr:
    return text.cast(pl.Categorical)


class Selection(NamedTuple):
    """The rows with one of `texts` in one of `fields`, in any case, and every `stride`th row."""

    fields: tuple[str, ...]
    texts: list[str]
    stride: int


class MalformedRow(NamedTuple):
    line: int
    error: str
    text: str


class _Block(NamedTuple):
    rows: pl.DataFrame
    lines: int
    blank_lines: int
    malformed: list[MalformedRow]


class TsvFile:
    """One file, read once. After `scan`, `rows` and `malformed` give its ledger."""

    def __init__(self, member: Member) -> None:
        self.member, self.name = member, member.name
        with wrap_archive_errors(self.name):
            line = member.stream.readline(MAX_LINE_BYTES).decode("utf-8-sig", "replace")
        self.tabs = line.count("\t")
        self.headers = line.rstrip().split("\t")
        self.positions = {_normalize_header(name): index for index, name in enumerate(self.headers)}
        self.rows = 0
        self.malformed: list[MalformedRow] = []
        if self.tabs < 2 or "\r" in line.rstrip() or "\0" in line:
            raise InputError(
                f"{self.name}, line 1 is not a header of tab-separated UTF-8 text with LF or "
                f"CRLF line ends: it starts {line[:40]!r}. {ORIGINAL_FILE_HINT}"
            )

    def position(self, *headers: str) -> int | None:
        points = (self.positions.get(_normalize_header(header)) for header in headers)
        return next((index for index in points if index is not None), None)

    def scan(
        self,
        fields: Mapping[str, Field],
        only: Selection | None = None,
        guards: Mapping[str, Field] = {},
    ) -> Iterator[pl.DataFrame]:
        """Yield the valid rows a block at a time, with their `line`. `only` lets most be skipped.

        `guards` are checked only where lines are uneven: there a missing field and a missing
        final tab look alike, and the content tells them apart.
        """
        for field in fields.values():
            if self.position(*field.headers) is None and not field.may_be_absent:
                raise InputError(
                    f"{self.name} has no column {field.headers[0]}. {ORIGINAL_FILE_HINT}"
                )
        reader = _BlockReader(self, fields, guards, only)
        first_line = 2
        for block in self._map_blocks(reader.read):
            self.malformed += [bad._replace(line=bad.line + first_line) for bad in block.malformed]
            self.rows += block.lines - block.blank_lines
            self._validate_malformed_count(
                max(MAX_MALFORMED_ROWS, MAX_MALFORMED_FRACTION * self.rows)
            )
            yield block.rows.with_columns(pl.col("line").cast(pl.Int64) + first_line)
            first_line += block.lines
        if not self.rows:
            raise InputError(f"{self.name} has no rows under its header.")
        self._validate_malformed_count(self.rows - 1)
        if self.malformed:
            first = self.malformed[0]
            emit_notice(
                f"{self.name}: {len(self.malformed):,} damaged rows were left out. The first is "
                f"line {first.line}."
            )

    def ledger(self, source: str, unit: str) -> Ledger:
        lines = ", ".join(str(bad.line) for bad in self.malformed[:MAX_LISTED_LINES])
        more = " and others" if len(self.malformed) > MAX_LISTED_LINES else ""
        reason = f"too many or too few fields, or a value out of place: line {lines}{more}"
        return Ledger(source, self.rows, unit).add_drop(len(self.malformed), "damaged", reason)

    def to_raw_table(self, rows: pl.DataFrame) -> RawTable:
        text = {"large_string": TEXT, "string": TEXT}
        cells = (
            rows.drop("line")
            .to_arrow()
            .to_pandas(
                date_as_object=False,
                split_blocks=True,
                types_mapper=lambda kind: text.get(str(kind)),
            )
        )
        return RawTable(cells.set_axis(rows["line"].to_numpy()), Path(self.name))

    def _map_blocks(self, read: Callable[[np.ndarray], _Block]) -> Iterator[_Block]:
        with (
            track_progress(f"Reading {self.name}", self.member.size) as bar,
            ThreadPoolExecutor(get_thread_count()) as pool,
        ):
            # `map` submits one task beyond `buffersize`, and each pending block holds a buffer.
            for block in pool.map(read, self._read_blocks(), buffersize=MAX_PENDING_BLOCKS - 1):
                bar.update(self.member.stored.tell())
                yield block

    def _read_blocks(self) -> Iterator[np.ndarray]:
        stream: Any = self.member.stream
        # Fresh memory costs as much as reading. A buffer is free again once its block is yielded.
        buffers = cycle(np.empty((MAX_PENDING_BLOCKS, BLOCK_BYTES + MAX_LINE_BYTES + 1), np.uint8))
        with wrap_archive_errors(self.name):
            while size := stream.readinto((buffer := next(buffers))[:BLOCK_BYTES]):
                rest = stream.readline(MAX_LINE_BYTES)
                buffer[size : size + len(rest)] = np.frombuffer(rest, np.uint8)
                size += len(rest)
                if buffer[size - 1] != NEWLINE:
                    last = buffer[:size].tobytes().rpartition(b"\n")[2]
                    if last.strip() and not 0 <= last.count(b"\t") - len(self.headers) + 1 <= 1:
                        raise InputError(
                            f"{self.name} ends in the middle of a row, so it was cut short, and "
                            "the rows that are missing would count as absences. Download or "
                            "unpack it again."
                        )
                    buffer[size], size = NEWLINE, size + 1
                yield buffer[:size]

    def _validate_malformed_count(self, max_count: float) -> None:
        if len(self.malformed) > max_count:
            first = self.malformed[0]
            raise InputError(
                f"{self.name}, line {first.line} {first.error}, and {len(self.malformed):,} of the "
                f"first {self.rows:,} rows are damaged. {ORIGINAL_FILE_HINT}"
            )


@dataclass(frozen=True)
class _BlockReader:
    file: TsvFile
    fields: Mapping[str, Field]
    guards: Mapping[str, Field]
    only: Selection | None

    def read(self, block: np.ndarray) -> _Block:
        if (even := UniformLines.from_bytes(block, self.file.tabs)) is None:
            return self._read_uneven(block.tobytes().split(b"\n")[:-1])
        chosen = np.arange(len(even))
        if self.only:
            columns = [self.file.position(*self.fields[name].headers) for name in self.only.fields]
            mask = even.find_candidates(cast(list[int], columns), self.only.texts)
            mask[:: self.only.stride] = True
            chosen = chosen[mask]
        text = even.take(chosen)
        rows, errors = self._parse(text, self.fields)
        malformed = _make_malformed_rows(errors, text.split(b"\n") if errors else [])
        malformed = [bad._replace(line=int(chosen[bad.line])) for bad in malformed]
        return _Block(_assign_line_numbers(rows, chosen), len(even), 0, malformed)

    def _read_uneven(self, lines: list[bytes]) -> _Block:
        width = len(self.file.headers)
        valid, errors, blank = [], {}, 0
        for index, line in enumerate(lines):
            matches, ends_in_tab = line.count(b"\t") + 1, line.endswith((b"\t", b"\t\r"))
            if not line.strip():
                blank += 1
            elif matches == width or (matches == width + 1 and ends_in_tab):
                valid.append(index)
            else:
                named = matches - (ends_in_tab and self.file.tabs == width)
                errors[index] = f"has {named} fields where the header has {width}"
        text = b"".join(lines[index] + b"\n" for index in valid)
        rows, shifted = self._parse(text, {**self.fields, **self.guards})
        rows = rows.select("line", *self.fields)
        if self.only:
            names = pl.col(self.only.fields).cast(pl.String).str.to_lowercase()
            requested = pl.any_horizontal(names.is_in([text.lower() for text in self.only.texts]))
            rows = rows.filter(requested | (pl.col("line") % self.only.stride == 0))
        errors |= {valid[index]: error for index, error in shifted.items()}
        return _Block(
            _assign_line_numbers(rows, valid),
            len(lines),
            blank,
            _make_malformed_rows(errors, lines),
        )

    def _parse(
        self, block: bytes, fields: Mapping[str, Field]
    ) -> tuple[pl.DataFrame, dict[int, str]]:
        """The rows whose values all parse, and what is wrong with the others."""
        points = {name: self.file.position(*field.headers) for name, field in fields.items()}
        fields = {n: f for n, f in fields.items() if points[n] is not None or f.may_be_absent}
        text = (
            pl.scan_csv(
                block,
                separator="\t",
                quote_char=None,
                has_header=False,
                schema={str(index): pl.String for index in range(self.file.tabs + 1)},
                encoding="utf8-lossy",
                truncate_ragged_lines=True,
                missing_columns="insert",
                extra_columns="ignore",
                raise_if_empty=False,
            )
            .select(
                pl.lit(None, pl.String).alias(name)
                if points[name] is None
                else pl.col(str(points[name])).alias(name)
                for name in fields
            )
            .with_row_index("line")
            .collect()
        )
        rows = text.select("line", *(f.parse(pl.col(n)).alias(n) for n, f in fields.items()))
        errors: dict[int, str] = {}
        for name, field in fields.items():
            if rows[name].null_count() > (text[name].null_count() if field.may_be_blank else 0):
                invalid = rows[name].is_null() & (
                    text[name].is_not_null() | (not field.may_be_blank)
                )
                for index, value in text.filter(invalid).select("line", name).iter_rows():
                    errors.setdefault(index, f"has '{(value or '')[:40]}' for {field.headers[0]}")
        return rows.filter(~pl.col("line").is_in(list(errors))) if errors else rows, errors


def _assign_line_numbers(rows: pl.DataFrame, lines: np.ndarray | list[int]) -> pl.DataFrame:
    return rows.with_columns(line=pl.Series(lines, dtype=pl.UInt32).gather(rows["line"]))


def _make_malformed_rows(errors: Mapping[int, str], lines: list[bytes]) -> list[MalformedRow]:
    return [
        MalformedRow(index, errors[index], lines[index].decode(errors="replace"))
        for index in sorted(errors)
    ]


def _normalize_header(header: str) -> str:
    return re.sub(r'[ _"]', "", header).casefold()
