"""Build the QGIS plugin's zip: python3 qgis_plugin/build_zip.py

QGIS installs it as it is. The official repository also needs the five contact options.
"""

import argparse
import re
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PLUGIN = ROOT / "qgis_plugin" / "isdm"
CONTACT = ("author", "email", "homepage", "repository", "tracker")
MAX_BYTES = 25_000_000


def read_version() -> str:
    text = (ROOT / "isdm_gis" / "__init__.py").read_text(encoding="utf-8")
    return re.findall(r'__version__ = "(.+)"', text)[0]


def list_files(directory: Path) -> list[Path]:
    """All but hidden files and Python's caches, which the repository refuses."""
    return [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file()
        and not any(
            part.startswith((".", "__pycache__")) for part in path.relative_to(directory).parts
        )
    ]


def read_contents(contact: dict[str, str]) -> dict[str, bytes]:
    """The plugin, and under source/ what its set-up installs."""
    files = {path.relative_to(PLUGIN).as_posix(): path for path in list_files(PLUGIN)}
    source = [ROOT / name for name in ("pyproject.toml", "README.md", "LICENSE")]
    for path in source + list_files(ROOT / "isdm_gis"):
        files[f"source/{path.relative_to(ROOT).as_posix()}"] = path
    contents = {name: path.read_bytes() for name, path in files.items()}
    contents["LICENSE"] = contents["source/LICENSE"]
    added = {"version": read_version(), "author": "The isdm-gis contributors", **contact}
    # QGIS reads the file with interpolation, where % is special.
    lines = (f"{key}={value.replace('%', '%%')}\n" for key, value in added.items())
    contents["metadata.txt"] += "".join(lines).encode()
    return contents


def build_zip(output: Path, contact: dict[str, str]) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = output.with_name(f".{output.name}.draft")
    with zipfile.ZipFile(temporary_path, "w") as archive:
        for name, content in sorted(read_contents(contact).items()):
            entry = zipfile.ZipInfo(f"{PLUGIN.name}/{name}")  # undated, so that builds repeat
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    if (size := temporary_path.stat().st_size) > MAX_BYTES:
        temporary_path.unlink()
        raise SystemExit(f"The zip has {size:,} bytes, and the repository takes {MAX_BYTES:,}.")
    temporary_path.replace(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-o", "--output", type=Path, default=ROOT / "dist" / f"isdm-{read_version()}.zip"
    )
    for key in CONTACT:
        parser.add_argument(f"--{key}")
    arguments = vars(parser.parse_args())
    build_zip(arguments["output"], {key: arguments[key] for key in CONTACT if arguments[key]})
    print(f"Wrote {arguments['output']}")
    if missing := [f"--{key}" for key in CONTACT if not arguments[key]]:
        print(f"To upload it to the official repository, also give {', '.join(missing)}.")


if __name__ == "__main__":
    main()
