"""The ODMAP protocol (overview, data, model, assessment, prediction), as far as a run knows it."""

from collections.abc import Iterator, Mapping
from typing import Any

from isdm_gis.covariates.recipes import FILE_KEYS
from isdm_gis.covariates.years import format_years
from isdm_gis.report.data import ReportData
from isdm_gis.report.formatting import format_number, format_percent

# Each element with its lines. One with none is for the authors to fill in.
Section = dict[str, list[str]]
LENGTHS = ("thin", "support", "radius", "block", "max_uncertainty")
SOURCE_KEYS = ("format", "years", "season", "thin", "site", "region", "max_uncertainty")
ROLES = {
    "likelihood": "in the likelihood",
    "false-positive": "in the likelihood, with false positives",
    "presence-only": "presence-only counts by cell",
}


OBJECTIVES = {
    "occupancy": "the probability of occupancy",
    "abundance": "expected abundance, and the probability of occupancy",
}
ALGORITHMS = {"occupancy": "occupancy", "abundance": "N-mixture"}
LINKS = {"occupancy": "logit", "abundance": "log"}
ASSUMPTIONS = {
    "occupancy": [
        "Occupancy does not change between the visits to a site in one year.",
        "A source reports the species only where it lives, unless it has false positives.",
    ],
    "abundance": [
        "The number of individuals does not change between the visits to a site in one year.",
        "Individuals are detected independently, and none is misidentified or counted twice.",
        "All sources' sites have one area, unless their supports differ.",
    ],
}


def describe_odmap(data: ReportData) -> dict[str, Section]:
    return {
        "Overview": _describe_overview(data),
        "Data": _describe_data(data),
        "Model": _describe_model(data),
        "Assessment": _describe_assessment(data),
        "Prediction": _describe_prediction(data),
    }


def _describe_overview(data: ReportData) -> Section:
    summary, band, state = data.summary, data.occupancy, data.species.fit.metadata.state
    resolution = data.settings.get("grid", {}).get("resolution")
    scale = [f"Cells of {resolution}."] if resolution else []
    if band and summary.map:
        across, down = map(format_number, band.size_km)
        scale.append(f"{summary.map.cells:,} cells, over about {across} × {down} km.")
    software = ", ".join(f"{name} {version}" for name, version in summary.software.items())
    transfer = ", and transfer to scenarios" if summary.scenarios else ""
    return {
        "Authorship": [],
        "Objective": [f"Mapping {OBJECTIVES[state]}{transfer}."],
        "Taxon": [summary.species],
        "Location": [f"The map spans {band.extent}."] if band else [],
        "Scale": [*scale, data.describe_years()],
        "Biodiversity data": [
            f"{name}: {ROLES.get(s.role, s.role)}" for name, s in summary.sources.items()
        ],
        "Predictors": [", ".join(data.species.fit.metadata.covariates) or "None."],
        "Hypotheses": [],
        "Assumptions": [
            *ASSUMPTIONS[state],
            "Given the model's terms, sites are independent and all sources see one surface.",
            "The relation to the covariates holds wherever, and whenever, it is mapped.",
        ],
        "Algorithms": [
            f"A Bayesian integrated {ALGORITHMS[state]} model, sampled by Hamiltonian Monte Carlo."
        ],
        "Workflow": [
            "Covariates are put on the grid; records are filtered and thinned as the ledger shows; "
            "all evidence is fitted in one likelihood; and each draw is mapped."
        ],
        "Software": [f"{software}.", f"Seed {summary.seed}."],
    }


def _describe_data(data: ReportData) -> Section:
    settings, metadata = data.settings, data.species.fit.metadata
    sources = [
        f"{name}: {source.records:,} records in {source.sites_detected:,} cells."
        if source.role == "presence-only"
        else f"{name}: {source.records:,} records at {source.sites:,} sites, "
        f"{source.sites_detected:,} of them with a detection."
        for name, source in data.summary.sources.items()
    ]
    for name, source in settings.get("sources", {}).items():
        read = {key: source["survey"][key] for key in SOURCE_KEYS if key in source["survey"]}
        sources.append(f"{name} is set as: {_format_settings(read | source['observation'])}.")
    split = "None: every record was fitted."
    for scheme in data.scores["held_out"][:1]:
        split = f"For the scores, {scheme} were held out whole. The maps use every record."
    scenarios = [
        f"{scenario}, {name}: {_format_settings(recipe)}."
        for scenario, recipes in settings.get("scenarios", {}).items()
        for name, recipe in recipes.items()
    ]
    return {
        "Biodiversity data": sources,
        "Data partitioning": [split],
        "Predictor variables": [
            f"{n}: {_format_settings(recipe)}." for n, recipe in metadata.recipes.items()
        ]
        or ["None."],
        "Transfer data": scenarios or ["None."],
    }


def _describe_model(data: ReportData) -> Section:
    summary, sampling = data.summary, data.summary.sampling
    metadata = data.species.fit.metadata
    model = {k: v for k, v in data.settings.get("model", {}).items() if k != metadata.state}
    if metadata.has_abundance:
        model.setdefault("abundance_distribution", "poisson")
    settings_lines = [
        f"{LINKS[metadata.state]} {metadata.state}: {summary.formula}",
        *([f"{_format_settings(model)}."] if model else []),
    ]
    settings_lines += [
        f"Sub-model {n}: {_format_settings(s)}."
        for n, s in data.settings.get("submodels", {}).items()
    ]
    settings_lines.append(f"{sampling['chains']} chains of {sampling['draws_per_chain']:,} draws.")
    space = (
        "The model has a spatial term." if metadata.spatial else "The model has no spatial term."
    )
    if moran := summary.checks and summary.checks.residual_autocorrelation:
        space += f" Moran's I of its residuals is {moran['morans_i']:.3f}."
    threshold = "None."
    if data.plan:
        threshold = f"{data.plan.get_totals(summary.species)['']['threshold']:g}, " + (
            "as given."
            if "threshold" in data.plan.record.settings
            else "at which the range is as large as the expected occupied area."
        )
    return {
        "Variable pre-selection": [],
        "Multicollinearity": [_describe_correlation(data, metadata.covariates)],
        "Settings": settings_lines,
        "Estimates": ["Posterior means with 95% intervals: see the coefficients."],
        "Selection and averaging": ["One model. Any smooth's penalty is estimated with the rest."],
        "Non-independence": [space],
        "Threshold": [threshold],
    }


def _describe_assessment(data: ReportData) -> Section:
    lines = [
        f"Held out, {row['source']}: AUC {format_number(row['auc'])}, Brier score "
        f"{format_number(row.get('brier'))}, log score {format_number(row.get('log_score'))}."
        for row in data.scores.to_dict("records")
    ]
    lines += [
        f"Held-out counts, {row['source']}: RMSE {format_number(row['count_rmse'])}, log score "
        f"{format_number(row['count_log_score'])}."
        for row in data.scores.to_dict("records")
        if row.get("individuals_expected", 0) > 0
    ]
    if loo := data.summary.checks and data.summary.checks.loo:
        lines.append(
            f"PSIS-LOO by place: {format_number(loo['elpd'], 5)} "
            f"(SE {format_number(loo['elpd_se'])})."
        )
    return {"Performance": lines or ["None."], "Plausibility check": []}


def _describe_prediction(data: ReportData) -> Section:
    summary = data.summary
    if not summary.map:
        return {"Output": [f"None: {summary.why_not_mapped}."]}
    fraction = format_percent(summary.map.extrapolated_share)
    output = [f"{summary.occupancy_scale.capitalize()} occupancy of one site in each cell."]
    if (metadata := data.species.fit.metadata).has_abundance:
        output.append(f"{metadata.scale.capitalize()} abundance: {metadata.abundance_unit}.")
    return {
        "Output": output,
        "Uncertainty": [
            "The posterior SD and 95% interval of each cell.",
            f"Novel environments by MESS, which is negative in {fraction} of cells.",
        ],
    }


def _describe_correlation(data: ReportData, names: list[str]) -> str:
    table = data.covariates.drop_duplicates("covariate", keep="last").set_index("covariate")
    pairs = [
        (abs(r), r, first, second)
        for position, first in enumerate(names)
        for second in names[position + 1 :]
        if first in table.index and abs(r := table.loc[first].get(f"r_{second}", 2)) <= 1
    ]
    if not pairs:
        return "Terms that repeat others are refused."
    _, r, first, second = max(pairs)
    return (
        f"Over the map, the closest pair of covariates is {first} and {second} "
        f"(r = {format_number(r, 2)})."
    )


def _format_settings(settings: Mapping[str, Any]) -> str:
    return "; ".join(_list_settings(settings))


def _list_settings(settings: Mapping[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if key == "season":
            value = " to ".join(f"{day // 100:02}-{day % 100:02}" for day in value)
        elif key in (*LENGTHS, "summary_radius"):
            value = f"{value:,g} m"
        elif key == "site_area":
            value = f"{value:g} km²"
        elif key in FILE_KEYS and isinstance(value, dict):
            first, *others = value.values()
            value = f"{first[0]} and {len(others)} more, for {format_years(map(int, value))}"
        elif isinstance(value, list):
            value = ", ".join(map(str, value[:8])) + f" and {len(value) - 8} more" * (
                len(value) > 8
            )
        if value is not False:
            yield key if value is True else f"{key} {value}"
