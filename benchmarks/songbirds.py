"""Five-fold scores on real eBird and BBS records, beside mgcv and gradient boosting.

python benchmarks/songbirds.py RESULTS SURVEYS [--fold-seed N] [--block 50km] [--species NAME ...]

SURVEYS is the test set of Lunt et al. as one table; docs/calibration.md describes it. The peers
get the same folds. It needs R with mgcv, and scikit-learn.
"""

import json
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from pyproj import Transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import GroupKFold
from study import build_parser, run_study

from isdm_gis import NotConvergedError, validate_project
from isdm_gis.assessment.scores import estimates

SPECIES = ["wood_thrush", "canada_warbler", "cerulean_warbler", "golden_winged_warbler"]
HABITAT = ["elev", "slope", "ppt", "dev", "forest", "road"]
PEER_VARIABLES = [
    *HABITAT,
    "x",
    "y",
    "ebird",
    "log_duration",
    "log_distance",
    "stationary",
    "bbs_day",
]
OCCUPANCY = " + ".join(f"s({name})" for name in HABITAT) + " + s(x, y, k=100)"
TIMING = "s(day, k=5) + s(time, k=5)"
DETECTION = {
    "ebird": f"log(duration) + log1p(distance) + {TIMING}",
    "bbs": f"{TIMING} + (1 | route)",
}
MAX_TREES, DEPTHS = 400, (2, 4)


def build_peer_variables(table: pd.DataFrame) -> pd.DataFrame:
    to_albers = Transformer.from_crs(4326, 5070, always_xy=True)
    x, y = np.divide(to_albers.transform(table["longitude"], table["latitude"]), 1000)
    is_ebird, distance = table["source"] == "ebird", table["distance"].where(table["distance"] > 0)
    return table.assign(
        x=x,
        y=y,
        ebird=is_ebird * 1,
        log_duration=np.log(table["duration"].where(is_ebird, 1)),
        log_distance=np.log(distance.where(is_ebird).fillna(1)),
        stationary=(is_ebird & distance.isna()) * 1,
        bbs_day=table["day"].where(~is_ebird, 0),
        route=pd.factorize(table["route"])[0],
    )[[*PEER_VARIABLES, "day", "time", "route"]]


def predict_with_mgcv(records: pd.DataFrame, model: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "records.csv"), Path(directory, "predicted.txt")
        records.astype({"observed": int}).to_csv(input_path)
        script = Path(__file__).with_name("songbirds_mgcv.R")
        subprocess.run(["Rscript", script, input_path, output_path, model], check=True)
        return np.loadtxt(output_path)


def predict_with_boosting(records: pd.DataFrame) -> np.ndarray:
    """The depth and the number of trees are chosen by three folds of the training records."""
    x, y = records[PEER_VARIABLES].to_numpy(), records["observed"].to_numpy()
    make_model = partial(
        HistGradientBoostingClassifier, learning_rate=0.05, l2_regularization=1, random_state=1
    )
    predicted = np.zeros(len(y))
    for fold in records["fold"].unique():
        is_held_out = (records["fold"] == fold).to_numpy()
        x_train, y_train = x[~is_held_out], y[~is_held_out]
        loss = np.zeros((len(DEPTHS), MAX_TREES))
        for train, test in GroupKFold(3).split(x_train, groups=records["unit"][~is_held_out]):
            for row, depth in zip(loss, DEPTHS, strict=True):
                trees = make_model(max_depth=depth, max_iter=MAX_TREES)
                trees.fit(x_train[train], y_train[train])
                stages = np.array([p[:, 1] for p in trees.staged_predict_proba(x_train[test])])
                row -= np.log(np.where(y_train[test], stages, 1 - stages)).sum(axis=1)
        depth, last = np.unravel_index(loss.argmin(), loss.shape)
        best = make_model(max_depth=DEPTHS[depth], max_iter=last + 1).fit(x_train, y_train)
        predicted[is_held_out] = best.predict_proba(x[is_held_out])[:, 1]
    return predicted


def predict_with_isdm(surveys: Path, species: str, fold_seed: int, block: str) -> pd.DataFrame:
    keys = {"species": [species], "seed": fold_seed, "model.occupancy": OCCUPANCY}
    keys |= {"validation.folds": 5} | ({} if block == "none" else {"validation.block": block})
    for name, formula in DETECTION.items():
        source = {"path": str(surveys), "keep.source": name, "detections": species}
        keys |= {f"sources.{name}.{k}": v for k, v in (source | {"detection": formula}).items()}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "project.toml")
        path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
        return validate_project(path).predictions


def score_methods(surveys: Path, species: str, fold_seed: int, block: str) -> list[dict]:
    start = time.process_time()
    try:
        records = predict_with_isdm(surveys, species, fold_seed, block)
    except NotConvergedError as error:
        return [{"method": "isdm-gis", "error": str(error)}]
    cpu_seconds = time.process_time() - start
    table = pd.read_csv(surveys).iloc[records["line"] - 2].reset_index(drop=True)
    assert (table[species] == records["observed"]).all()
    records = records.join(build_peer_variables(table))
    methods = {
        "isdm-gis": records["predicted"],
        "mgcv": predict_with_mgcv(records, "baseline"),
        "mgcv, same terms": predict_with_mgcv(records, "extended"),
        "gradient boosting": predict_with_boosting(records),
    }
    reference, rows = estimates(records)["log_score"], []
    for method, predicted in methods.items():
        scores = estimates(records.assign(predicted=predicted))
        difference = reference - scores["log_score"]
        rows.append(
            {"method": method, "records": len(records)}
            | {name: score.value for name, score in scores.items()}
            | {"isdm_minus_method": difference.value, "difference_se": difference.error}
        )
    rows[0]["cpu_seconds"] = cpu_seconds
    return rows


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("surveys", type=Path)
    parser.add_argument("--fold-seed", type=int, default=2)
    parser.add_argument("--block", default="none", help="Hold out blocks of this size.")
    parser.add_argument("--species", nargs="+", default=SPECIES)
    arguments = parser.parse_args()
    jobs = [
        {"species": species, "fold_seed": arguments.fold_seed, "block": arguments.block}
        for species in arguments.species
    ]
    runs = run_study(jobs, partial(score_methods, arguments.surveys.absolute()), arguments)
    print(runs.round(5).to_string(index=False))
