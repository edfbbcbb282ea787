import subprocess
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import geopandas as gpd
import pytest
import shapely
from distributed import Client

from isdm_gis import compare_project, validate_project
from isdm_gis.workflow import executor
from tests.projects import GRID, PROJECT, differing, isdm, start_isdm, visible, write_flock

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
EXTRA = '[validation]\nfolds = 2\n[planning]\nhexagons = "10km"\n'


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    with ExitStack() as stack:

        def start(program, *arguments):
            command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *LOOPBACK]
            command += ["--scheduler-file", directory / "scheduler.json", *arguments]
            process = subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        start("scheduler", "--port", "0")
        workers = {
            name: start("worker", "--no-nanny", "--nthreads", "2", "--name", name) for name in "ab"
        }
        client = Client(scheduler_file=directory / "scheduler.json", set_as_default=False)
        stack.enter_context(client).wait_for_workers(2, timeout=120)
        yield SimpleNamespace(client=client, workers=workers, address=client.scheduler.address)


def test_losing_a_worker_mid_run_gives_the_local_outputs(cluster, tmp_path):
    project = write_flock(tmp_path, ["lark", "pipit"], EXTRA)
    # 200,000 cells, so that the maps' tiles are spread too.
    finer = 'region = "region.gpkg"\nresolution = "100m"\ncrs = "EPSG:32618"'
    project.write_text(project.read_text().replace('like = "height.tif"', finer))
    gpd.GeoSeries([shapely.box(*GRID.bounds)], crs=GRID.crs).to_file(tmp_path / "region.gpkg")
    run = start_isdm("run", project, "-o", tmp_path / "far", "--scheduler", cluster.address)
    busy, deadline = [], time.monotonic() + 300
    while not (busy and any((tmp_path / "far").glob(".isdm-work/cache/draws-*"))):
        assert run.poll() is None, run.communicate()
        assert time.monotonic() < deadline
        busy = [worker for worker, tasks in cluster.client.processing().items() if tasks]
        time.sleep(0.02)
    cluster.workers[cluster.client.scheduler_info()["workers"][busy[0]]["name"]].kill()
    output = run.communicate(timeout=600)
    assert run.returncode == 0, output
    assert len(cluster.client.nthreads()) == 1
    kinds = cluster.client.run_on_scheduler(
        lambda dask_scheduler: {
            str(entry[0]).split("-")[0] for entry in dask_scheduler.transition_log
        }
    )
    assert {"_run_on_worker", "_map_tiles"} <= kinds
    assert isdm("run", project, "-o", tmp_path / "near").exit_code == 0
    assert differing(visible(tmp_path / "far"), visible(tmp_path / "near")) == []


def test_validate_and_compare_match_local_results(cluster, tmp_path):
    project = write_flock(tmp_path, ["lark"], '[variants.plain]\nmodel.occupancy = "height"\n')
    for function in (validate_project, compare_project):
        assert function(project, scheduler=cluster.address).scores.equals(function(project).scores)


def test_a_worker_with_other_code_is_refused(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "compute_software_hash", lambda: "another")
    project = write_flock(tmp_path, ["lark"])
    result = isdm("fit", project, "-o", tmp_path / "out", "--scheduler", cluster.address)
    assert result.exit_code == 2
    assert "other versions" in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_malformed_address_is_refused(tmp_path):
    result = isdm("fit", write_flock(tmp_path), "-o", tmp_path / "out", "--scheduler", "what://")
    assert result.exit_code == 2
    assert "no Dask scheduler" in result.stderr


def test_a_single_fit_does_not_load_the_cluster_library(tmp_path):
    project = write_flock(tmp_path, ["lark"])
    project.write_text(PROJECT)
    command = ["-X", "importtime", "-m", "isdm_gis", "run", project, "-o", tmp_path / "out"]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    assert " xarray.core" in done.stderr
    assert " distributed" not in done.stderr
