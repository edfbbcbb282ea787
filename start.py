"""Set up isdm-gis in .venv beside this file, then map the sample or run the tests.

python3 start.py example    maps sample_data/ into results/
python3 start.py test       runs the tests; further arguments go to pytest
python3 start.py install    only installs, with the test and lint tools
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
SCRIPTS_DIRECTORY = "Scripts" if os.name == "nt" else "bin"
INSTALLER, ENVIRONMENT = ROOT / ".uv", ROOT / ".venv"
COMMANDS = {
    "example": (".", ["isdm_gis", "run", "sample_data/project.toml", "--output", "results"]),
    "test": (".[test]", ["pytest"]),
    "install": (".[test,lint]", []),
}


def run_module(environment: Path, *arguments: str) -> None:
    command = [str(environment / SCRIPTS_DIRECTORY / "python"), "-m", *arguments]
    variables = {"UV_SYSTEM_CERTS": "1", **os.environ}
    if status := subprocess.run(command, cwd=ROOT, env=variables).returncode:
        sys.exit(status)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    package, command = COMMANDS[sys.argv[1]]
    print(f"Installing into {ENVIRONMENT}. The first time takes a minute or two.", flush=True)
    # uv finds or fetches the Python in .python-version, the newest that every library is built for.
    if not INSTALLER.exists():
        venv.create(INSTALLER, with_pip=True, symlinks=os.name != "nt")
    run_module(INSTALLER, "pip", "install", "--quiet", "--disable-pip-version-check", "uv")
    run_module(INSTALLER, "uv", "venv", "--quiet", "--allow-existing", str(ENVIRONMENT))
    install = ["uv", "pip", "install", "--quiet", "--compile-bytecode", "--editable", package]
    run_module(INSTALLER, *install, "--python", str(ENVIRONMENT))
    if command:
        run_module(ENVIRONMENT, *command, *sys.argv[2:])
