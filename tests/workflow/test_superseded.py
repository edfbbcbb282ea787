import shutil
from pathlib import Path

from tests.projects import isdm

VERSION_1 = Path(__file__).parents[1] / "stored/version_1"


def test_superseded_version_1_files_are_kept_only_under_observations(tmp_path):
    stored = shutil.copytree(VERSION_1, tmp_path / "stored")
    results = stored / "results"
    old_fit, old_map = ((results / "lark" / n).read_bytes() for n in ("fit.nc", "occupancy.tif"))
    for name in ("superseded/wren/fit.nc", "kept/report-1.2"):
        (path := results / ".isdm-work" / name).parent.mkdir(parents=True)
        path.write_bytes(old_fit)

    # Without maps, nothing replaces the superseded ones.
    result = isdm("fit", stored / "inputs/results.toml", "-o", results)
    assert result.exit_code == 0, result.output

    shared = [
        path.read_bytes()
        for path in results.rglob("*")
        if path.is_file() and "observations" not in path.parts
    ]
    assert old_fit not in shared
    assert old_map not in shared
    private = results / "observations/.isdm-superseded"
    assert (private / "lark/occupancy.tif").read_bytes() == old_map
    assert (private / "wren/fit.nc").read_bytes() == old_fit
