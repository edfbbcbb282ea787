"""The public Fit: a posterior with all that it needs to predict."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError, NotConvergedError, require_type, suggest_names
from isdm_gis.core.progress import emit_notice
from isdm_gis.fit.metadata import FitMetadata
from isdm_gis.fit.netcdf import Draws, FitData, read_fit, write_fit
from isdm_gis.fit.stacks import STACK_FILE, complete_stack, read_run_covariates
from isdm_gis.fit.summaries import (
    SUFFIXES,
    coefficient_table,
    list_layer_names,
    summaries,
    summarize_rows,
)
from isdm_gis.model.formula import YEAR
from isdm_gis.model.joint import DETECTION
from isdm_gis.model.prediction import Levels, PredictorDraws
from isdm_gis.model.settings import OCCUPANCY
from isdm_gis.model.state import AnyPrediction, StateDraws
from isdm_gis.storage.atomic import write_file_atomically

if TYPE_CHECKING:
    import xarray as xr
    from numpy.typing import ArrayLike
    from pyproj import CRS

    from isdm_gis.fit.trend import Trend

MAX_DYNAMIC_DRAWS = 1000


@dataclass(frozen=True)
class Fit:
    """One species' fitted model. `path` is its fit.nc, if it was loaded from one.

    A fit that was made in this process also has what could identify records, and is never saved:
    the draws of random effects at every level, each site's log-likelihood and, for a trend with
    no map, the sites' covariates.
    """

    metadata: FitMetadata = field(repr=False)
    data: FitData = field(repr=False)
    path: Path | None = None
    stack: xr.Dataset | None = field(default=None, repr=False)
    unshared_levels: Mapping[tuple[str, str], Levels] = field(default_factory=dict, repr=False)
    unmapped_sites: pd.DataFrame | None = field(default=None, repr=False)
    compute_log_likelihood: Callable[[], dict[str, np.ndarray]] | None = field(
        default=None, repr=False
    )
    _predictor_draws: dict[str, PredictorDraws] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def draws(self) -> dict[str, Draws]:
        """The dense parameters, by variable of fit.nc."""
        return self.data.draws

    @property
    def species(self) -> str:
        return self.metadata.species

    @property
    def converged(self) -> bool:
        return self.metadata.convergence.is_met

    def predict(
        self, stack: xr.Dataset | None = None, *, baseline: xr.Dataset | None = None
    ) -> xr.Dataset:
        """Map occupancy, in the last year if the model has years.

        Parameters
        ----------
        stack : xarray.Dataset, optional
            Covariates with dimensions (y, x); by default those that the fit was made with.
        baseline : xarray.Dataset, optional
            Covariates on the same grid, from which the change is taken draw by draw.

        Returns
        -------
        xarray.Dataset
            (y, x) layers: `occupancy` with `_sd`, `_lower` and `_upper` (95%), `mess` and
            `survey_distance_km`. With `baseline`, also `change` with its SD and interval. An
            abundance model adds `abundance` and `abundance_change` likewise.
        """
        from isdm_gis.fit.predict import predict_maps

        self.require_convergence()
        baseline = None if baseline is None else self._resolve_stack(baseline)
        return predict_maps(self.metadata, self.get_state(), self.covariates(stack), baseline)

    def cell_draws(
        self, stack: xr.Dataset | None = None, *, most: int | None = None, quantity: str = OCCUPANCY
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Iterate over joint draws of the map, tile by tile.

        Parameters
        ----------
        stack : xarray.Dataset, optional
            Covariates with dimensions (y, x); by default those that the fit was made with.
        most : int, optional
            The maximum number of draws, evenly spaced.
        quantity : str
            "occupancy" or, of an abundance model, "abundance".

        Returns
        -------
        iterator of (numpy.ndarray, numpy.ndarray)
            Indices into the flattened (y, x) stack, and `quantity` with shape (cell, draw).
        """
        from isdm_gis.fit.predict import iterate_cell_draws

        self.require_convergence()
        if quantity not in (names := self.metadata.quantities):
            raise InputError(f"the fit has no '{quantity}'. {suggest_names(quantity, names)}")
        return iterate_cell_draws(
            self.metadata, self.get_state().thin(most), self.covariates(stack), quantity
        )

    def covariates(self, stack: xr.Dataset | None = None) -> xr.Dataset:
        """Get the covariates that a map is predicted from.

        Parameters
        ----------
        stack : xarray.Dataset, optional
            Covariates with dimensions (y, x); by default those that the fit was made with.

        Returns
        -------
        xarray.Dataset
            `stack`, with any summary layers that it lacks.
        """
        if (result := self._resolve_stack(stack)) is None:
            raise InputError(
                f"the {STACK_FILE} that the fit was made with is not beside it, or has changed "
                "since. Give the covariates to map."
            )
        return result

    def response(
        self, *names: str, at: Mapping[str, Any] | None = None, **values: ArrayLike
    ) -> xr.Dataset:
        """Predict occupancy along covariates, without s(x, y).

        Parameters
        ----------
        *names : str
            Covariates to vary over their surveyed range.
        at : mapping, optional
            Values of the other covariates; by default their means or modal classes.
        **values : array-like
            Covariates to vary over these values, in their own units.

        Returns
        -------
        xarray.Dataset
            `occupancy` with `_sd`, `_lower` and `_upper` (95%), with a dimension a covariate.
            An abundance model adds `abundance` likewise.
        """
        from isdm_gis.fit.predict import response

        self.require_convergence()
        return response(self.metadata, self.get_state(), dict.fromkeys(names) | values, at or {})

    def predict_table(
        self, table: pd.DataFrame, stack: xr.Dataset | None = None, *, crs: CRS | str | None = None
    ) -> pd.DataFrame:
        """Predict occupancy at the rows of a table.

        Parameters
        ----------
        table : pandas.DataFrame or geopandas.GeoDataFrame
            A covariate comes from the column of its name, or else from the row's cell in `stack`.
        stack : xarray.Dataset, optional
            Covariates with dimensions (y, x); by default those that the fit was made with.
        crs : pyproj.CRS or str, optional
            Of the table's coordinates; by default that of the sources.

        Returns
        -------
        pandas.DataFrame
            `occupancy` with `_sd`, `_lower` and `_upper` (95%), and `mess`, indexed as `table` is.
            A spatial fit adds `survey_distance_km`. An abundance model adds `abundance` with its
            SD and interval, and `abundance_scale`.
        """
        from isdm_gis.fit.rows import compute_survey_distances, prepare_rows, read_row_years

        self.require_convergence()
        get_rows = prepare_rows(self.metadata, table, lambda: self._resolve_stack(stack), crs)
        years, state = read_row_years(self.metadata, values := get_rows(None)), self.get_state()

        def predict_tile(tile: slice) -> AnyPrediction:
            tile_years = None if years is None else years[tile]
            return state.predict(lambda year: get_rows(year).iloc[tile], tile_years)

        rows = summarize_rows(predict_tile, len(table), self.metadata.quantities)
        result = pd.DataFrame(rows.T, table.index, list_layer_names(self.metadata.quantities))
        if self.metadata.has_abundance:
            result["abundance_scale"] = self.metadata.scale
        result["mess"] = self.metadata.surveyed.similarity(values)
        if self.metadata.spatial:
            result["survey_distance_km"] = compute_survey_distances(self.metadata, values)
        return result

    def predict_detection(
        self, table: pd.DataFrame, source: str | None = None, *, crs: CRS | str | None = None
    ) -> pd.DataFrame:
        """The probability of a detection in one trial at an occupied site.

        In an abundance model, it is the probability of detecting one individual.

        Parameters
        ----------
        table
            One row a visit, with the variables of the source's detection model in their own units.
            A random effect whose column or level is unknown is drawn from its distribution.
        source
            The source's name. It may be left out where only one has a detection model.
        crs
            Of the table's coordinates, which s(x, y) needs. By default that of the sources.

        Returns
        -------
        pandas.DataFrame
            `detection` with its `_sd`, `_lower` and `_upper` (95%), indexed as `table` is.
        """
        from isdm_gis.fit.rows import extract_visit_covariates

        self.require_convergence()
        require_type(table, pd.DataFrame, "Read the file with pandas.")
        names = self.metadata.detection_sources
        if (name := source or (names[0] if len(names) == 1 else "")) not in names:
            raise InputError(
                f"source={source!r} has no detection model. {suggest_names(name, names)}"
            )
        values = extract_visit_covariates(self.metadata, name, table, crs)
        rows = summaries(self.compute_detection_draws(name, values).T.copy())
        return pd.DataFrame(rows.T, table.index, [f"detection{suffix}" for suffix in SUFFIXES])

    def occupancy_draws(
        self, table: pd.DataFrame, stack: xr.Dataset | None = None, *, crs: CRS | str | None = None
    ) -> xr.DataArray:
        """Compute posterior draws of occupancy at the rows of a table.

        Parameters
        ----------
        table : pandas.DataFrame or geopandas.GeoDataFrame
            A covariate comes from the column of its name, or else from the row's cell in `stack`.
        stack : xarray.Dataset, optional
            Covariates with dimensions (y, x); by default those that the fit was made with.
        crs : pyproj.CRS or str, optional
            Of the table's coordinates; by default that of the sources.

        Returns
        -------
        xarray.DataArray
            Shape (chain, draw, row). A row with a missing covariate is NaN.
        """
        import xarray as xr

        from isdm_gis.fit.rows import prepare_rows, read_row_years

        get_rows = prepare_rows(self.metadata, table, lambda: self._resolve_stack(stack), crs)
        years = read_row_years(self.metadata, get_rows(None))
        occupancy = self.get_state(thin=False).predict(get_rows, years).compute_probability().T
        chains, draws = map(np.arange, self.sample_shape)
        axes = [("chain", chains), ("draw", draws), ("row", table.index.to_flat_index().to_numpy())]
        return xr.DataArray(
            occupancy.reshape(*self.sample_shape, -1).astype(float), axes, name="occupancy"
        )

    def compute_trend(self, covariates: xr.Dataset | pd.DataFrame | None = None) -> pd.DataFrame:
        """Summarize mean occupancy in each year, and its change since the first, draw by draw.

        Parameters
        ----------
        covariates : xarray.Dataset or pandas.DataFrame, optional
            The cells or rows to average over. By default the fit's map or, for a fit of `Model.fit`
            that has none, its surveyed sites.

        Returns
        -------
        pandas.DataFrame
            The columns of trend.csv, a row a `year`: `occupancy`, `occupied_km2` (of a map of
            absolute occupancy), `change` and `change_percent`, each with `_sd`, `_lower` and
            `_upper` (95%); `decline_probability`; and `occupancy_scale`. An abundance model adds
            `abundance`, `population`, `abundance_change_percent` and
            `abundance_decline_probability`.
        """
        from isdm_gis.fit.rows import prepare_rows
        from isdm_gis.fit.trend import compute_row_trend

        self._require_years()
        if isinstance(covariates, pd.DataFrame):
            table = covariates.assign(**{YEAR: self.metadata.years[-1]})
            get_rows = prepare_rows(self.metadata, table, lambda: self._resolve_stack(None), None)
        elif covariates is None and (sites := self.unmapped_sites) is not None:
            table, get_rows = sites, lambda year: sites.assign(**{YEAR: year})
        else:
            return self.predict_trend(covariates).table
        return compute_row_trend(self.metadata, self.get_state(), get_rows, len(table))

    def predict_trend(self, stack: xr.Dataset | None = None) -> Trend:
        """Map every year, and the change from the first to the last.

        Parameters
        ----------
        stack : xarray.Dataset, optional
            Covariates with dimensions (y, x) or (year, y, x); by default the fit's own.

        Returns
        -------
        Trend
            Its `maps`, and the `table` of `compute_trend`.
        """
        from isdm_gis.fit.trend import predict_trend

        self._require_years()
        return predict_trend(self.metadata, self.get_state(), self.covariates(stack))

    def coefficients(self) -> pd.DataFrame:
        """Summarize every parameter but the smooths' basis coefficients.

        Returns
        -------
        pandas.DataFrame
            A row for each `part` and `term`, with its posterior summaries, `ess` and `r_hat`.
        """
        predictors, tables = self.metadata.all_predictors, []
        for draws in self.draws.values():
            predictor = predictors.get(draws.part)
            hidden = (
                {*predictor.labels} - {*predictor.reported_columns.values()} if predictor else ()
            )
            if shown := [index for index, term in enumerate(draws.terms) if term not in hidden]:
                terms = [draws.terms[index] for index in shown]
                tables.append(coefficient_table(draws.part, terms, draws.values[..., shown]))
        own = (entry.get("coefficients") for entry in self.metadata.submodels.values())
        tables += map(pd.DataFrame, filter(None, own))
        return pd.concat(tables, ignore_index=True)

    def summary(self) -> dict[str, Any]:
        """Describe the model, its sources and its convergence.

        Returns
        -------
        dict
            JSON values, under the keys of summary.json.
        """
        metadata, (chains, draws) = self.metadata, self.sample_shape
        shown = {"role", "records", "sites", "sites_detected", "support", "effort_means"}
        return {
            "species": metadata.species,
            "converged": self.converged,
            **{f"{quantity}_scale": metadata.scale for quantity in metadata.quantities},
            "why_relative": metadata.relative_reason,
            "formula": metadata.formula,
            **metadata.transition_formulas,
            "sources": {
                name: source.model_dump(include=shown) for name, source in metadata.sources.items()
            },
            "submodels": metadata.submodels,
            "information_shares": metadata.information_shares,
            **metadata.model_dump(include={"community"}, exclude_none=True),
            "convergence": asdict(metadata.convergence),
            "sampling": {"chains": chains, "draws_per_chain": draws, **metadata.sampling},
            "seed": metadata.seed,
            "software": metadata.software,
        }

    def to_arviz(self) -> xr.DataTree:
        """Convert the posterior for ArviZ.

        Returns
        -------
        xarray.DataTree
            The groups `posterior` and `sample_stats`. A fit from `Model.fit` also has
            `log_likelihood`, with shape (chain, draw, location), of the sources with absences.
        """
        import xarray as xr

        axes = "chain", "draw"
        coordinates = dict(zip(axes, map(np.arange, self.sample_shape), strict=True))
        terms = {f"{name}_term": list(draws.terms) for name, draws in self.draws.items()}
        posterior = {name: ((*axes, f"{name}_term"), d.values) for name, d in self.draws.items()}
        groups = {"posterior": xr.Dataset(posterior, coordinates | terms)}
        if (flags := self.data.is_divergent) is not None:
            groups["sample_stats"] = xr.Dataset({"diverging": (axes, flags)}, coordinates)
        if self.compute_log_likelihood:
            variables = {
                name: ((*axes, "location"), values.reshape(*self.sample_shape, -1))
                for name, values in self.compute_log_likelihood().items()
            }
            groups["log_likelihood"] = xr.Dataset(variables, coordinates)
        return xr.DataTree.from_dict(groups)

    def save(self, path: Path | str, *, overwrite: bool = False) -> None:
        """Write the fit as NetCDF, atomically and with no value per record.

        Parameters
        ----------
        path : path
            The file, usually fit.nc.
        overwrite : bool
            Whether to replace a file that isdm did not write.
        """
        surveyed = self.metadata.surveyed.coarsen_quantiles()
        metadata = self.metadata.model_copy(update={"surveyed": surveyed})
        with write_file_atomically(Path(path), overwrite=overwrite) as staging_directory:
            write_fit(staging_directory, metadata, self.data)

    def warn_if_relative(self) -> None:
        if reason := self.metadata.relative_reason:
            state = self.metadata.state
            emit_notice(f"{self.species}: {state} is relative, not absolute, as {reason}.")

    def require_convergence(self) -> None:
        """Raise NotConvergedError unless the draws meet the convergence rule."""
        if failures := self.metadata.convergence.failures:
            raise NotConvergedError(
                f"the fit did not converge ({'; '.join(failures)}), so it is not mapped. Try "
                "fewer terms or a lower k, a source with repeat visits, or a higher "
                "sampling.max_draws."
            )

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The numbers of chains, and of draws in each."""
        return self.draws[self.metadata.state].values.shape[:2]

    def get_terms(self, part: str) -> dict[str, np.ndarray]:
        """By term, the pooled draws of a part's dense coefficients and hyperparameters."""
        variables = [draws for draws in self.draws.values() if draws.part == part]
        columns = (zip(d.terms, np.concatenate(d.values).T, strict=True) for d in variables)
        return {term: values.astype(np.float32) for pairs in columns for term, values in pairs}

    def get_draws(self, part: str | None = None) -> PredictorDraws:
        """The linear predictor of a source or, by default, of the state, with its draws."""
        part = part or self.metadata.state
        if part not in self._predictor_draws:
            predictor, terms = self.metadata.all_predictors[part], self.get_terms(part)
            stored = {levels.label: levels for levels in self.data.levels if levels.part == part}
            # Joint draws of several species must not share the noise of unsampled nodes.
            salt = self.species if self.metadata.community else ""
            levels = {
                term.label: self.unshared_levels.get((part, term.label))
                or stored[term.label].expand(terms[term.sd_name], salt)
                for term in predictor.indexed_terms
            }
            coefficients = np.array([terms[label] for label in predictor.labels], np.float32)
            coefficients = coefficients.reshape(-1, np.prod(self.sample_shape))
            self._predictor_draws[part] = PredictorDraws(
                predictor, coefficients, terms, levels, salt
            )
        return self._predictor_draws[part]

    def get_state(self, *, thin: bool = True) -> StateDraws:
        """All the state's predictors. A dynamic model is costly to predict, so it is thinned."""
        parts = {part: self.get_draws(part) for part in self.metadata.predictors}
        is_relative = self.metadata.has_abundance and self.metadata.relative_reason
        reference = pd.DataFrame([self.metadata.typical], [0]) if is_relative else None
        state = StateDraws(parts, self.metadata.years, reference)
        return state.thin(MAX_DYNAMIC_DRAWS) if thin and state.is_dynamic else state

    def compute_detection_draws(self, source: str, visits: pd.DataFrame) -> np.ndarray:
        """The probability of a detection in one trial, with shape (draw, visit)."""
        values = self.get_draws(source).predict(visits).draw(np.random.default_rng(0)).T
        likelihood = self.metadata.sources[source].observation.likelihood
        return likelihood.predict_detection({DETECTION: values})

    def _require_years(self) -> None:
        if not self.metadata.years:
            raise InputError(
                f"the fit has no trend, as its formula, '{self.metadata.formula}', has no term of "
                "integer years. Fit it with one, such as year + (1 | year), or with colonization "
                "and extinction."
            )
        self.require_convergence()

    def _resolve_stack(self, stack: xr.Dataset | None) -> xr.Dataset | None:
        import xarray as xr

        if stack is None:
            return (
                read_run_covariates(self.path, self.metadata) if self.stack is None else self.stack
            )
        require_type(stack, xr.Dataset, "Open a file with read_stack; give rows to predict_table.")
        return complete_stack(stack, lambda: self._resolve_stack(None), self.metadata)


def load_fit(path: Path | str) -> Fit:
    """Open a saved fit. Nothing in it is run as code.

    Parameters
    ----------
    path : path
        A fit.nc of this or an earlier release.

    Returns
    -------
    Fit

    Raises
    ------
    InputError
        If the file is not a fit, or is corrupt.
    """
    path = Path(path).absolute()
    return Fit(*read_fit(path), path)
