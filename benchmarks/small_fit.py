"""Small fits, whole process, each beside a peer whose chains double until it meets the same rule.

python benchmarks/small_fit.py

Needs R with spOccupancy and rjags.
"""

import tempfile
from pathlib import Path

from fit_speed import time_command, time_model
from measuring import command
from paper_workload import SHARED
from simulated_species import Landscape

HERE = Path(__file__).parent


def hubbard_brook(directory: Path) -> list:
    """453 sites. Each case writes project.toml, and returns its peer's script and data."""
    text = (SHARED / "projects/hubbard_brook.toml").read_text().split("[sampling]")[0]
    (directory / "project.toml").write_text(text.replace('"../', f'"{SHARED}/'))
    return [HERE / "small_fit.R", SHARED / "data/hubbard_brook"]


def false_positives(directory: Path) -> list:
    """1,500 sites, and straight lines, which spares JAGS the smoothing."""
    landscape = Landscape.draw(4001, "common")
    tables = (
        landscape.simulate_atlas(landscape.draw_sites(300)),
        landscape.simulate_checklists(landscape.draw_sites(1200), false_rate=0.1),
    )
    with_layers = (
        t.assign(**{n: v[t["cell"]] for n, v in landscape.layers.items()}) for t in tables
    )
    project = landscape.write_project(directory, *with_layers)
    smooth = "s(height) + s(forest) + s(rain) + s(x, y, k=30)"
    text = project.read_text().replace(smooth, "height + forest + rain")
    project.write_text(text + 'role = "false-positive"\n')
    return [HERE / "small_fit_jags.R", directory]


def measure(directory: Path, peer: list) -> None:
    project, other = directory / "project.toml", directory / "other.toml"
    other.write_text(project.read_text().replace("OVEN", "BTBW"))  # to fill the caches
    cold, warm = (time_command(path, directory)[0] for path in (other, project))
    print(f"  isdm fit: {cold:.1f} s cold, {warm:.1f} s warm")
    if "OVEN" in project.read_text():
        print(f"  Model.fit: {[time_model(path) for path in (other, project)][1]:.2f} s")
    for iterations in (250 * 2**doublings for doublings in range(7)):
        seconds, _ = command(["Rscript", *peer, iterations], output := directory / "peer.txt")
        ess, r_hat = map(float, output.read_text().split()[-2:])
        print(f"  peer, 4 × {iterations}: {seconds:.1f} s, ESS {ess:.0f}, R-hat {r_hat:.3f}")
        if ess >= 400 and r_hat <= 1.01:
            break


if __name__ == "__main__":
    for case in (hubbard_brook, false_positives):
        print(case.__name__)
        with tempfile.TemporaryDirectory() as name:
            measure(Path(name), case(Path(name)))
