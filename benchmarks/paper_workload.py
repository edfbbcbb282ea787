"""The paper-sized fit, simulated by the script in the shared material."""

import shutil
import subprocess
import sys
from pathlib import Path

SHARED = Path(__file__).resolve().parents[2] / "shared"


def write_paper_project(
    directory: Path, seed: int, *, rare: bool = False, scale: float = 1
) -> Path:
    """Write paper_scale.csv and its project into `directory`, and return the project."""
    if not SHARED.is_dir():
        sys.exit(f"Skipped: this benchmark needs the shared material in {SHARED}.")
    options = ["--seed", str(seed), "--scale", str(scale), *(["--rare"] if rare else [])]
    script = SHARED / "bench" / "paper_scale.py"
    subprocess.run([sys.executable, script, directory / "paper_scale.csv", *options], check=True)
    return Path(shutil.copy(SHARED / "projects" / "paper_scale.toml", directory))
