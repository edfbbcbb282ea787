import os
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest

from tests.projects import differing, isdm, start_isdm, visible, write_flock

EXTRA = '[validation]\nholdout = 0.2\n[planning]\nhexagons = "10km"\n'
# Each kill costs a run. CI takes a few, and ISDM_TEST_KILLS=20 takes more.
KILLS = int(os.environ.get("ISDM_TEST_KILLS", 2))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A project with the results of an earlier seed in old/ and its own in new/, and its time."""
    project = write_flock(tmp_path_factory.mktemp("runs"), ("lark", "pipit"), EXTRA)
    assert isdm("run", project, "-o", project.parent / "old").exit_code == 0
    project.write_text("seed = 2\n" + project.read_text())
    start_time = time.monotonic()
    assert start_isdm("run", project, "-o", project.parent / "new").wait() == 0
    seconds = time.monotonic() - start_time
    return project, visible(project.parent / "old"), visible(project.parent / "new"), seconds


def assert_files_match_one_run(actual, old, new):
    assert actual.items() <= old.items() or actual.items() <= new.items(), (
        [name for name in actual if actual[name] != old.get(name)],
        [name for name in actual if actual[name] != new.get(name)],
    )


def assert_a_rerun_finishes(project, out, new):
    result = isdm("run", project, "-o", out)
    assert result.exit_code == 0, result.stderr
    assert differing(visible(out), new) == []
    assert not [*out.rglob(".isdm-scratch*"), *out.rglob("*.unfinished")]


@pytest.mark.parametrize("number", range(KILLS))
def test_a_killed_run_leaves_whole_files_of_one_run_and_resumes(runs, tmp_path, number):
    project, old, new, seconds = runs
    out = shutil.copytree(project.parent / "old", tmp_path / "out")
    run = start_isdm("run", project, "-o", out)
    time.sleep(seconds * (0.3 + 0.7 * (number + np.random.default_rng(number).random()) / KILLS))
    run.kill()
    run.communicate()
    assert_files_match_one_run(visible(out), old, new)
    assert_a_rerun_finishes(project, out, new)


@pytest.mark.parametrize("number", range(2 * KILLS))
def test_an_interrupted_publication_leaves_whole_files_and_resumes(
    runs, tmp_path, monkeypatch, number
):
    """A kill at a random time would seldom land there."""
    project, old, new, _ = runs
    out = shutil.copytree(project.parent / "old", tmp_path / "out")
    shutil.copytree(
        project.parent / "new/.isdm-work/cache", out / ".isdm-work/cache", dirs_exist_ok=True
    )
    fraction = (number + np.random.default_rng(number).random()) / (2 * KILLS)
    moves, replace = iter(range(int(fraction * 1.3 * len(new)))), os.replace

    def replace_or_stop(*paths):
        if next(moves, None) is None:
            raise KeyboardInterrupt
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_or_stop)
        assert isdm("run", project, "-o", out).exit_code == 130
    assert_files_match_one_run(visible(out), old, new)
    assert_a_rerun_finishes(project, out, new)


def test_ctrl_c_stops_all_threads_and_removes_temporary_files(runs, tmp_path):
    project = write_flock(tmp_path, extra="[sampling]\ness = 50000\n")
    run = start_isdm("run", project, "-o", tmp_path / "out", "--progress", "json")
    next(line for line in run.stderr if "Sampling" in line)
    run.send_signal(signal.SIGINT)
    assert "Traceback" not in run.communicate(timeout=120)[1]
    assert run.returncode == 130
    assert visible(tmp_path / "out") == {}
    assert not [*(tmp_path / "out").glob(".isdm-scratch*")]


@pytest.mark.parametrize("number", range(KILLS))
def test_a_full_disk_is_named_and_loses_nothing(runs, tmp_path, number):
    project, _, new, _ = runs
    needed = sum(-(-f.stat().st_size // 4096) * 4 for f in (project.parent / "new").rglob("*.*"))
    (disk := tmp_path / "disk").mkdir()

    def mount(options):
        return subprocess.run(
            ["mount", "-t", "tmpfs", "-o", options, "tmpfs", disk], capture_output=True
        )

    if (
        not shutil.which("mount")
        or mount(f"size={int(0.6 * needed * (number + 0.5) / KILLS)}k").returncode
    ):
        pytest.skip("needs the right to mount a small disk")
    try:
        result = isdm("run", project, "-o", disk / "out")
        assert (result.exit_code, "the disk is full" in result.stderr) == (2, True), result.stderr
        actual = visible(disk / "out")
        for name in [name for name in actual if name.endswith((".tif", ".nc", ".gpkg"))]:
            assert "planning/" in name or actual[name] == new[name]
        mount("remount,size=200m").check_returncode()
        assert_a_rerun_finishes(project, disk / "out", new)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
