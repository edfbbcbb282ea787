"""From a saved fit and files of covariates to files of predictions."""

from pathlib import Path

import pandas as pd

from isdm_gis.core.errors import InputError, format_names
from isdm_gis.covariates.io import read_stack
from isdm_gis.fit.fit import Fit, load_fit
from isdm_gis.fit.rasters import map_files, write_maps, write_trend
from isdm_gis.storage.atomic import (
    check_writable,
    write_directory_atomically,
    write_file_atomically,
)
from isdm_gis.storage.tables import write_csv


def predict_maps(
    fit_file: Path,
    directory: Path,
    covariates: Path | None,
    baseline: Path | None,
    *,
    overwrite: bool,
) -> None:
    fit = _load_fit(fit_file)
    files = map_files(directory, fit.metadata.state, has_baseline=bool(baseline))
    check_writable(files, overwrite=overwrite)
    stack, before = (read_stack(path) if path else None for path in (covariates, baseline))
    maps = fit.predict(stack, baseline=before)
    trend = fit.predict_trend(stack) if fit.metadata.years and not baseline else None
    with write_directory_atomically(directory, overwrite=overwrite) as staging:
        write_maps(maps, staging)
        if trend:
            write_trend(trend, staging)


def predict_rows(
    fit_file: Path,
    table_file: Path,
    output: Path,
    covariates: Path | None,
    crs: str | None,
    *,
    overwrite: bool,
) -> None:
    """Write the table's own columns, as they were, followed by the predictions."""
    from isdm_gis.surveys.io.tables import open_table, read_table

    if output.suffix.lower() != ".csv":
        raise InputError(f"predictions at a table are written as CSV. End {output} with .csv.")
    stack = read_stack(covariates) if covariates else None
    fit = _load_fit(fit_file)
    metadata = fit.metadata
    table = read_table(table_file, metadata.levels, {*metadata.groups} - {*metadata.names})
    predictions = fit.predict_table(table, stack, crs=crs)
    original = open_table(table_file).data
    if duplicates := [name for name in predictions if name in original]:
        raise InputError(
            f"{table_file.name} already has a column {format_names(duplicates)}. Rename it."
        )
    with write_file_atomically(output, overwrite=overwrite) as staging:
        write_csv(pd.concat([original, predictions], axis=1), staging)


def _load_fit(path: Path) -> Fit:
    fit = load_fit(path)
    fit.warn_if_relative()
    return fit
