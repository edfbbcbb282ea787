"""Species fitted together, against a simulated truth, stock NUTS and a published fit."""

import json
import shutil

import geopandas as gpd
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import MCMC, NUTS
from scipy.special import expit

import isdm_gis
from isdm_gis import Community, InputError, Model, Source
from tests.projects import GRID, HEIGHT, survey_table, write_layer
from tests.rasters import read_band

SCALED_HEIGHT = (HEIGHT - 580) / 120
TRUTH = {
    name: expit(intercept + slope * SCALED_HEIGHT)
    for name, (intercept, slope) in {
        "lark": (0.5, 1.4),
        "pipit": (-0.5, 0.8),
        "wren": (0, 1.1),
        "owl": (-4.5, 1.1),
        "dodo": (-np.inf, 0),
    }.items()
}
PROJECT = """
species = ["lark", "pipit", "wren", "owl", "dodo"]
grid.like = "height.tif"
covariates.height.raster = "height.tif"

[sources.atlas]
path = "atlas.csv"
site = "site"
detections = "{species}"

[sources.museum]
path = "museum.csv"
presence_only = true
species_column = "name"

[model]
occupancy = "height"
community = true
"""
PRODUCTS = '[planning]\nhexagons = "15km"\n[validation]\n'


def simulate_atlas(site_count=200, visit_count=3):
    rng = np.random.default_rng(0)
    cells = rng.choice(GRID.mask.size, site_count, replace=False)
    sites = survey_table(cells, rng, site=range(site_count), height=SCALED_HEIGHT.flat[cells])
    table = sites.loc[sites.index.repeat(visit_count)].reset_index(drop=True)
    for name, occupancy in TRUTH.items():
        is_occupied = (rng.random(site_count) < occupancy.flat[cells]).repeat(visit_count)
        table[name] = is_occupied * (rng.random(len(table)) < 0.5) * 1
    # Nobody listened for wrens at 40 of the sites, nor at some other visits.
    return table.assign(wren=table["wren"].mask((table["site"] < 40) | (table.index % 10 == 0)))


def write_project(directory, text=PROJECT):
    rng = np.random.default_rng(1)
    write_layer(directory / "height.tif", HEIGHT)
    simulate_atlas().drop(columns="height").to_csv(directory / "atlas.csv", index=False)
    presences = []
    for name in ("lark", "pipit"):
        intensity = -np.log1p(-TRUTH[name]).ravel()
        cells = rng.choice(len(intensity), 60, replace=False, p=intensity / intensity.sum())
        presences.append(survey_table(cells, rng, name=name))
    pd.concat(presences).to_csv(directory / "museum.csv", index=False)
    (directory / "project.toml").write_text(text, encoding="utf-8")
    return directory / "project.toml"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = write_project(tmp_path_factory.mktemp("community"), PROJECT + PRODUCTS)
    return project.parent / "out", isdm_gis.run_project(project, project.parent / "out")


def test_each_species_has_its_own_map_and_records(run):
    output, fits = run
    for name in ("lark", "pipit", "wren", "owl"):
        assert np.abs(read_band(output / name / "occupancy.tif") - TRUTH[name]).mean() < 0.08
    sources = {name: fit.summary()["sources"] for name, fit in fits.items()}
    assert [name for name in fits if "museum" in sources[name]] == ["lark", "pipit"]
    assert sources["pipit"]["museum"]["records"] == 60
    assert (sources["lark"]["atlas"]["sites"], sources["wren"]["atlas"]["sites"]) == (200, 160)
    assert sources["wren"]["atlas"]["records"] == simulate_atlas()["wren"].count()
    ledger = pd.read_csv(output / "wren/ledger.csv").set_index("step")["records"]
    assert ledger["used"] == sources["wren"]["atlas"]["records"]
    assert set(pd.read_csv(output / "validation.csv")["species"]) == set(TRUTH)


def test_a_species_fit_predicts_alone(run, tmp_path):
    output, fits = run
    fit = isdm_gis.load_fit(shutil.copy(output / "owl/fit.nc", tmp_path))
    maps = fit.predict(fits["owl"].covariates())
    np.testing.assert_allclose(maps["occupancy"], read_band(output / "owl/occupancy.tif"), 1e-5)


def test_the_verdict_says_what_is_borrowed(run):
    output, _ = run
    summaries = {name: json.loads((output / name / "summary.json").read_text()) for name in TRUTH}
    shares = {name: summary["community"]["borrowed_share"] for name, summary in summaries.items()}
    assert shares["lark"] < 0.5 < shares["owl"] < shares["dodo"]
    pages = {name: (output / name / "report.html").read_text(encoding="utf-8") for name in TRUTH}
    assert "Mostly from its own records" in pages["lark"]
    assert "Mostly borrowed from the community" in pages["owl"]
    assert "Never detected" in pages["dodo"]
    assert not pd.read_csv(output / "planning/species.csv", index_col=0)["included"]["dodo"]


def test_richness_has_intervals_of_joint_draws(run):
    output, fits = run
    species = pd.read_csv(output / "planning/species.csv").query("included")["species"]
    draws = sum(np.vstack([d for _, d in fits[name].cell_draws(most=1000)]) for name in species)
    lower, upper = np.quantile(draws, [0.025, 0.975], axis=1)
    for name, expected in {"lower": lower, "upper": upper, "sd": draws.std(1, ddof=1)}.items():
        actual = read_band(output / f"planning/richness_{name}.tif")
        np.testing.assert_allclose(actual.ravel(), expected, 1e-3)
    units = gpd.read_file(output / "planning/units.gpkg").dropna(subset="richness")
    assert units["richness"].between(units["richness_lower"], units["richness_upper"]).all()
    assert (units["richness_upper"] - units["richness_lower"]).max() <= (upper - lower).max()


def test_a_change_of_the_species_list_refits_all(run, tmp_path):
    directory = shutil.copytree(run[0].parent, tmp_path / "copy")
    project, table = directory / "project.toml", directory / "out/community/coefficients.csv"
    project.write_text(PROJECT.replace(', "dodo"', ""), encoding="utf-8")
    before = pd.read_csv(table, index_col=["part", "term"])["mean"]
    fits = isdm_gis.run_project(project, directory / "out", maps=False)
    assert {fit.metadata.community.species_count for fit in fits.values()} == {4}
    after, key = pd.read_csv(table, index_col=["part", "term"])["mean"], "mean(Intercept)"
    assert after["occupancy", key] > before["occupancy", key]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PROJECT + 'colonization = "1"\nextinction = "1"', "colonization"),
        (PROJECT + "[overrides.owl.model]\nprior_sd = 1", "overrides"),
        (PROJECT + '[submodels.a]\nprobability = "height.tif"\nspecies = ["owl"]', "submodels"),
        (PROJECT.replace('"name"', '"name"\nrole = "covariate"'), "role 'covariate'"),
        (PROJECT.replace(', "pipit", "wren", "owl", "dodo"', ""), "at least two species"),
    ],
)
def test_check_refuses_by_name(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        isdm_gis.check_project(write_project(tmp_path, text))


def test_a_model_points_to_the_community():
    with pytest.raises(InputError, match=r"isdm_gis\.Community"):
        Model("1", {"atlas": Source(simulate_atlas(), detections="lark")}, community=True)


def test_draws_agree_with_stock_nuts():
    """With blanks, a species that one source lacks, and one with no detection."""
    table, names = simulate_atlas(), list(TRUTH)
    is_second = table["site"] >= 120
    table.loc[is_second, "pipit"] = np.nan
    sources = {
        name: Source(rows, site="site", detections="{species}", blank="missing")
        for name, rows in {"a": table[~is_second], "b": table[is_second]}.items()
    }
    community = Community("height", sources, species=names, standardize=False, prior_sd=1.5)
    fits = community.fit()
    by_site = table.groupby("site")
    detections, trials = by_site[names].sum().to_numpy().T, by_site[names].count().to_numpy().T
    height, source = by_site["height"].first().to_numpy(), (np.arange(200) >= 120) * 1

    def model():
        mean = numpyro.sample("mean", dist.Normal(0, 1.5).expand([4, 1]))
        sd = numpyro.sample("sd", dist.LogNormal(np.log(0.7), 0.75).expand([4, 1]))
        noise = numpyro.sample("noise", dist.Normal().expand([4, len(names)]))
        beta = numpyro.deterministic("beta", mean + sd * noise)
        logit, detection = beta[0, :, None] + beta[1, :, None] * height, beta[2:][source].T
        present = logit + detections * detection - trials * jax.nn.softplus(detection)
        total = jax.numpy.where(detections > 0, present, jax.nn.softplus(present))
        numpyro.factor("surveys", total - jax.nn.softplus(logit))

    nuts = MCMC(NUTS(model), num_warmup=500, num_samples=2000, progress_bar=False)
    nuts.run(jax.random.key(0))
    expected = np.asarray(nuts.get_samples()["beta"][:, :2])
    actual = np.stack([np.concatenate(fits[n].draws["occupancy"].values) for n in names], axis=-1)
    assert (np.abs(actual.mean(0) - expected.mean(0)) < 0.2 * expected.std(0)).all()
    np.testing.assert_allclose(actual.std(0), expected.std(0), rtol=0.15)


def test_twelve_species_agree_with_spoccupancy(shared, tmp_path):
    project = shared / "projects/hubbard_brook_community.toml"
    fits = isdm_gis.run_project(project, tmp_path, maps=False)
    tables = {name: fit.coefficients() for name, fit in fits.items()}
    published = pd.read_csv(shared / "data/hubbard_brook_trends/published.csv")
    published = published.query("model == 'community_2015'")
    terms = ["Intercept", "elevation", "I(elevation**2)", "Intercept", "day", "tod", "I(day**2)"]
    keys = list(zip(["occupancy"] * 3 + ["hubbard"] * 4, terms, strict=True))
    means = pd.read_csv(tmp_path / "community/coefficients.csv", index_col=[0, 1])["mean"]
    by_species = [table.set_index(["part", "term"])["mean"] for table in tables.values()]
    actual = [means[part, f"mean({term})"] for part, term in keys]
    actual += [table[key] for key in keys for table in by_species]
    blocks = ["occurrence means", "detection means", "occurrence", "detection"]
    expected = pd.concat([published[published["block"] == block] for block in blocks])
    assert (np.abs(actual - expected["mean"]) / expected["sd"]).max() < 0.3
