"""The tutorials, run as they are written, from a built wheel and outside the checkout."""

import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", site]
    subprocess.run(build, cwd=ROOT, check=True)
    zipfile.ZipFile(next(site.glob("*.whl"))).extractall(site)

    def run(folder, *arguments):
        options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
        done = subprocess.run([sys.executable, *arguments], capture_output=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert str(site) in run(site.parent, "-c", "import isdm_gis; print(isdm_gis.__file__)")
    return run


def test_the_command_line_tutorial(python, tmp_path):
    (tmp_path / "warbler.toml").write_text(*blocks("tutorial.md", "toml"))
    for line in "".join(blocks("tutorial.md", "sh")).splitlines():
        python(tmp_path, "-m", "isdm_gis", *shlex.split(line.removeprefix("isdm ")))
    page = (tmp_path / "results/ridge_warbler/report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("Calibrated on held-out", "Range and protection"))
    assert (tmp_path / "results/planning/marxan/input.dat").is_file()


def test_the_python_tutorial(python, tmp_path):
    code = "".join(blocks("python.md", "python")) + 'assert change["change"].mean() < -0.05'
    assert "occupied_km2" in python(tmp_path, "-c", code + "; print(list(parcels))")
    assert (tmp_path / "results/planning/zonation/valley_pipit.tif").is_file()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (file or page.name)
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
