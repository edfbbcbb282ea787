"""Table output: CSV that is safe in spreadsheets, and GeoPackage options and field names."""

from pathlib import Path

import pandas as pd

GEOPACKAGE_OPTIONS = {"VERSION": "1.2"}  # which older QGIS opens without a warning


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table` without its index, with ' before any text that would start a formula."""
    escaped = table.copy(deep=False)
    for name in table.select_dtypes(exclude=["number", "bool", "datetime"]):
        escaped[name] = _escape_formulas(table[name])
    escaped.columns = pd.Index(_escape_formulas(table.columns.to_series()))
    escaped.to_csv(path, index=False)


def _escape_formulas(values: pd.Series) -> pd.Series:
    text = values.astype("string")
    formula = text.str.match(r"[=@\t\r]|[+-](?![\d.,]*(?:\d[eE][+-]?\d+)?$)", na=False)
    return text.mask(formula, "'" + text)


def make_unique_name(name: str, used_names: set[str]) -> str:
    """Append _ to `name` until it is not in the lower-case `used_names`, then add it there."""
    while name.lower() in used_names:
        name += "_"
    used_names.add(name.lower())
    return name
