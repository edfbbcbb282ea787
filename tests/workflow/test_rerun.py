import os
import pickle
import shutil

import pandas as pd
import pytest

from isdm_gis import run_project, write_example
from isdm_gis.covariates import stack
from isdm_gis.fit import build
from isdm_gis.modeling import inputs
from isdm_gis.storage.atomic import lock_directory
from isdm_gis.surveys import read
from isdm_gis.workflow import species_outputs
from tests.projects import RAIN, contents, differing, isdm, visible, write_flock, write_layer

BOTH = ("lark", "pipit")
VALIDATION = "[validation]\nholdout = 0.2\n"


@pytest.fixture
def calls(monkeypatch):
    """The names of the costly functions, once for each call."""
    made = []

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (made.append(name), function(*a, **k))[1])

    for owner, name in [
        (build, "sample"),
        (stack, "measure_grid"),
        (read, "read_download"),
        (build, "fit_state_predictors"),
        (species_outputs, "write_species"),
    ]:
        count(owner, name)
    return made


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = write_flock(tmp_path_factory.mktemp("flock"), BOTH, VALIDATION)
    assert isdm("run", project, "-o", project.parent / "out").exit_code == 0
    return project.parent


@pytest.fixture
def project(finished, tmp_path):
    """A finished run, moved to another folder."""
    return shutil.copytree(finished, tmp_path / "copy") / "project.toml"


def rerun(project, command="run"):
    return isdm(command, project, "-o", project.parent / "out")


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def assert_like_a_fresh_run(project):
    isdm("run", project, "-o", project.parent / "fresh")
    assert differing(visible(project.parent / "out"), visible(project.parent / "fresh")) == []


def test_an_unchanged_project_is_not_touched(project, calls):
    def times():
        return {name: (project.parent / "out" / name).stat().st_mtime_ns for name in files}

    files = visible(project.parent / "out")
    before, result = times(), rerun(project)
    assert result.stdout.count("up to date") == 2
    assert (calls, times()) == ([], before)


def test_only_the_species_that_changed_is_fitted_again(project, calls):
    edit(project, "[validation]", '[overrides.pipit]\nmodel.occupancy = "rain"\n[validation]')
    assert "lark     up to date" in rerun(project).stdout
    assert (calls.count("sample"), calls.count("write_species")) == (2, 1)  # with its fold
    assert "measure_grid" not in calls
    assert_like_a_fresh_run(project)


def test_a_new_scenario_needs_no_sampling(project, calls):
    edit(project, "[model]", '[scenarios.wet]\nrain = { expression = "rain + 50" }\n[model]')
    assert rerun(project).exit_code == 0
    assert {"sample", "measure_grid"}.isdisjoint(calls)
    assert_like_a_fresh_run(project)


def test_a_file_is_seen_to_change_though_its_size_and_time_do_not(project):
    atlas = project.with_name("atlas.csv")
    before, lines = atlas.stat(), atlas.read_text().splitlines(keepends=True)
    row = next(i for i, line in enumerate(lines) if ",0,0,0" in line)
    lines[row] = lines[row].replace(",0,0,0", ",4,0,4")
    atlas.write_text("".join(lines))
    os.utime(atlas, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "up to date" not in rerun(project).stdout
    assert_like_a_fresh_run(project)


def test_only_the_layer_that_changed_is_measured_again(project, calls):
    write_layer(project.with_name("rain.tif"), RAIN[::-1])
    rerun(project)
    assert calls.count("measure_grid") == 1
    assert_like_a_fresh_run(project)


def test_a_missing_output_is_made_again(project, calls):
    before = visible(project.parent / "out")
    for name in ("lark/occupancy.tif", "validation.csv", "covariates.tif", "pipit/report.html"):
        (project.parent / "out" / name).unlink()
    assert rerun(project).exit_code == 0
    assert "sample" not in calls
    assert differing(visible(project.parent / "out"), before) == []


def test_a_dropped_species_is_superseded_and_user_files_stay(project):
    out = project.parent / "out"
    (out / "pipit" / "notes.txt").write_text("mine")
    old = (out / "pipit" / "occupancy.tif").read_bytes()
    edit(project, ", 'pipit'", "")
    assert "superseded: 'species pipit'" in rerun(project).stderr
    assert (out / ".isdm-work/superseded/pipit/occupancy.tif").read_bytes() == old
    (out / "pipit" / "notes.txt").unlink()
    assert_like_a_fresh_run(project)


def test_validating_a_changed_model_supersedes_its_maps(project):
    edit(project, "height + rain", "height")
    assert rerun(project, "validate").exit_code == 0
    names = visible(project.parent / "out")
    assert sorted(names) == [
        "calibration.csv",
        "covariates.csv",
        "covariates.qml",
        "covariates.tif",
        "validation.csv",
    ]
    edit(project, VALIDATION, "")
    edit(project, '"height"', '"rain"')
    rerun(project)
    assert not (project.parent / "out" / "validation.csv").exists()


def test_validating_brings_the_reports_up_to_date(project):
    edit(project, "0.2", "0.3")
    rerun(project, "validate")
    assert_like_a_fresh_run(project)


@pytest.mark.parametrize(
    ("failure", "status"),
    [("column", "bad input"), ("override", "bad input"), ("zeros", "bad input"), ("bug", "failed")],
)
def test_one_species_failing_leaves_the_others_fresh_and_itself_absent(
    project, monkeypatch, failure, status
):
    edit(project, "[grid]", "seed = 2\n[grid]")
    atlas = pd.read_csv(project.with_name("atlas.csv"))
    if failure == "override":
        edit(project, "[validation]", '[overrides.lark]\nmodel.occupancy = "snow"\n[validation]')
    elif failure == "bug":
        write = species_outputs.write_species
        monkeypatch.setattr(
            species_outputs,
            "write_species",
            lambda name, *arguments, **options: (
                write(name, *arguments, **options) if name != "lark" else 1 / 0
            ),
        )
    else:
        atlas.assign(lark=9 * (failure == "column")).to_csv(
            project.with_name("atlas.csv"), index=False
        )
    result = rerun(project)
    assert result.exit_code == (1 if failure == "bug" else 2)
    assert f"lark     {status}\npipit    done" in result.stdout
    # The message may quote a record, so the shareable index does not repeat it.
    index = (project.parent / "out/report.html").read_text(encoding="utf-8")
    assert "lark failed: see the command&#39;s output.</p>" in index
    names = visible(project.parent / "out")
    assert "pipit/occupancy.tif" in names
    assert not any(name.startswith("lark/") for name in names)
    assert set(pd.read_csv(project.parent / "out/validation.csv").species) == {"pipit"}


def test_two_commands_cannot_write_one_directory(project):
    out = project.parent / "out"
    edit(project, "[validation]", '[variants.wet]\nmodel.occupancy = "rain"\n[validation]')
    before = contents(out)
    with lock_directory(out):
        results = [rerun(project, command) for command in ("run", "fit", "validate", "compare")]
        results += [isdm(command, out) for command in ("plan", "report")]
    for item in results:
        assert (item.exit_code, "another isdm" in item.stderr) == (2, True), item.stderr
    assert contents(out) == before


def test_an_unsigned_cache_entry_is_never_unpickled(project, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "sprung",)

    entries = list((project.parent / "out/.isdm-work/cache").iterdir())
    for entry in entries:
        entry.write_bytes(pickle.dumps(Trap()))
    (project.parent / "out/lark/fit.nc").unlink()
    assert rerun(project).exit_code == 0
    assert entries
    assert not (tmp_path / "sprung").exists()
    assert_like_a_fresh_run(project)


def test_downloads_layers_and_bases_are_made_once_for_all_species_and_runs(tmp_path, calls):
    write_example(tmp_path)
    project = tmp_path / "project.toml"
    edit(project, "s(elevation) + s(forest) + s(x, y, k=30)", "elevation")
    run_project(project, tmp_path / "out", maps=False)
    assert calls.count("read_download") == project.read_text().count("\nformat = ")
    calls.clear()
    edit(project, 'occupancy = "elevation"', 'occupancy = "forest"')
    run_project(project, tmp_path / "out", maps=False)
    assert {"read_download", "measure_grid"}.isdisjoint(calls)
    kept = [path.name for path in (tmp_path / "out/.isdm-work/cache").iterdir()]
    assert not any(name.startswith(("download", "sample")) for name in kept)


def test_check_estimates_the_cost_and_refuses_too_many_records(project, monkeypatch):
    assert "GB of memory" in isdm("check", project).stdout
    monkeypatch.setattr(inputs, "MAX_RECORDS", 500)
    result = isdm("check", project)
    assert result.exit_code == 2
    assert all(text in result.stderr for text in ("600 records", "limit is 500", "GB of memory"))
