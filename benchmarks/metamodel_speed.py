"""A whole run with sub-models, beside the same project without them.

python benchmarks/metamodel_speed.py PROJECT
"""

import re
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import ISDM, command


def seconds(text: str) -> float:
    """The median of three runs, after one that fills the compile cache."""
    with tempfile.TemporaryDirectory() as folder:
        (project := Path(folder, "project.toml")).write_text(text, encoding="utf-8")
        runs = [command([*ISDM, "run", project, "-o", Path(folder, name)])[0] for name in "abcd"]
    return statistics.median(runs[1:])


if __name__ == "__main__":
    given = Path(sys.argv[1]).resolve()
    whole = given.read_text(encoding="utf-8").replace('"../', f'"{given.parents[1].as_posix()}/')
    naive = re.sub(r"(?ms)^\[(submodels\.|metamodel\]).*?(?=^\[|\Z)", "", whole)
    both, alone = seconds(whole), seconds(naive)
    print(f"{both:.1f} s with sub-models, {alone:.1f} s without: {both / alone:.1f} times")
