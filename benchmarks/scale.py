"""Many species, large maps and many planning units, each beside its baseline.

python benchmarks/scale.py {species,maps,layers,units} [--seed N]
"""

import argparse
import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from affine import Affine
from measuring import ISDM, command, timed
from pyproj import CRS
from scipy.ndimage import zoom
from scipy.special import expit
from simulated_species import DELTA, GRID, PROJECT, Landscape

import isdm_gis
from isdm_gis.geo.grid import Grid
from isdm_gis.modeling.cost import Cost


def write_project(folder: Path, seed: int, species: int) -> Path:
    """The species share their surveys, and differ in their ranges."""
    landscape = Landscape.draw(seed, "common")
    atlas, checklists = (
        landscape.simulate_atlas(landscape.draw_sites(2000)),
        landscape.simulate_checklists(landscape.draw_sites(3000)),
    )
    for number in range(species):
        weights = landscape.rng.normal(0, 0.7, len(landscape.layers))
        occupancy = expit(weights @ np.array([*landscape.layers.values()]) - 0.5)
        effort = sum(delta * checklists[name] for name, delta in DELTA.items())
        for table, visits, chance in ((atlas, 4, 0.4), (checklists, 1, 1 - 0.5**effort)):
            occupied = landscape.rng.random(len(table)) < occupancy[table["cell"]]
            table[f"bird{number}"] = landscape.rng.binomial(visits, chance * occupied)
    landscape.write_project(folder, atlas, checklists)
    return with_species(folder, range(species))


def with_species(folder: Path, numbers) -> Path:
    names = json.dumps([f"bird{number}" for number in numbers])
    text = PROJECT.replace('["lark"]', names).replace('"lark"', '"{species}"')
    (folder / "project.toml").write_text(text)
    return folder / "project.toml"


def finer_stack(fit, cells: float):
    """The fit's landscape in about this many cells, each with values of its own."""
    times = np.sqrt(cells / GRID.mask.size)
    shape = np.round(np.multiply(GRID.shape, times)).astype(int)
    grid = replace(
        GRID, transform=GRID.transform * Affine.scale(1 / times), mask=np.ones(shape, bool)
    )
    layers = {
        name: zoom(layer.to_numpy(), shape / GRID.shape, order=1)
        for name, layer in fit.covariates().items()
    }
    return grid.to_dataset(layers)


def one_fit(folder: Path, seed: int):
    (fit,) = isdm_gis.run_project(
        write_project(folder, seed, 1), folder / "out", maps=False
    ).values()
    print(f"{len(fit.pooled):,} draws of {fit.pooled.shape[1]} coefficients")
    return fit


def species(folder: Path, seed: int) -> None:
    write_project(folder, seed, 20)

    def run(numbers, name):
        return command([*ISDM, "run", with_species(folder, numbers), "-o", folder / name])

    run([0], "warming")
    singles = pd.DataFrame([run([number], f"only{number}") for number in range(20)])
    print(f"20 single runs: {singles[0].sum():.0f} s, {singles[1].max():.2f} GB")
    for count in (4, 20):
        seconds, gigabytes = run(range(count), f"first{count}")
        estimate = Cost(**isdm_gis.check_project(folder / "project.toml").attrs)
        share = seconds / singles[0][:count].sum()
        print(f"{count} species: {seconds:.0f} s ({share:.2f} of singles), {gigabytes:.2f} GB")
        print(f"  isdm check says {estimate}")
    print(f"the same again: {run(range(20), 'first20')[0]:.1f} s")


def maps(folder: Path, seed: int) -> None:
    fit = one_fit(folder, seed)
    for cells in (5e5, 2e6, 8e6):
        isdm_gis.save_stack(finer_stack(fit, cells), stack := folder / f"{cells:.0f}.tif")
        arguments = ["predict", fit.path, "--covariates", stack, "-o", stack.with_suffix("")]
        seconds, gigabytes = command([*ISDM, *arguments])
        each = 1e6 * seconds / cells
        print(f"{cells:,.0f} cells: {seconds:.1f} s, {each:.1f} µs each, {gigabytes:.2f} GB")


def layers(folder: Path, seed: int) -> None:
    """NumPy is handed its design matrix, and makes no map of extrapolation."""
    fit = one_fit(folder, seed)
    for cells in (1e4, 1.2e5):
        stack = finer_stack(fit, cells)
        ours, seconds = timed(partial(fit.predict, stack))
        places = Grid.from_dataset(stack).get_cell_centres(np.arange(stack["height"].size))
        x, y = places.to_metres(CRS(fit.metadata.projected_crs)).T / 1000
        table = pd.DataFrame({name: one.values.ravel() for name, one in stack.items()})
        matrix = fit.metadata.design.matrix(table.assign(x=x, y=y))
        theirs, peer = timed(partial(blocked_numpy, matrix, fit.pooled.T.astype(matrix.dtype)))
        assert np.allclose(theirs[3], ours["occupancy_upper"].values.ravel(), atol=1e-4)
        print(
            f"{cells:,.0f} cells: {seconds:.2f} s; NumPy {peer:.2f} s, {peer / seconds:.1f} times"
        )


def blocked_numpy(matrix: np.ndarray, draws: np.ndarray) -> np.ndarray:
    found = []
    for start in range(0, len(matrix), 1000):
        psi = expit(matrix[start : start + 1000] @ draws)
        found.append([psi.mean(1), psi.std(1), *np.quantile(psi, [0.025, 0.975], axis=1)])
    return np.hstack(found)


def units(folder: Path, seed: int) -> None:
    fit = one_fit(folder, seed)
    stack = finer_stack(fit, 1.2e5)
    hexagons = isdm_gis.make_hexagons(stack, "15ha")
    mapping = min(timed(lambda: fit.predict(stack))[1] for _ in range(3))
    seconds = min(
        timed(lambda: isdm_gis.summarize_units(fit, hexagons, stack))[1] for _ in range(3)
    )
    print(f"{len(hexagons):,} units: {seconds:.2f} s, {seconds / mapping:.2f} times the map")


if __name__ == "__main__":
    benchmarks = {one.__name__: one for one in (species, maps, layers, units)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--seed", type=int, default=3001)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks[given.benchmark](Path(scratch), given.seed)
