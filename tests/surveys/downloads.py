"""Small eBird, BBS and GBIF files, written for a test."""

import pandas as pd

from isdm_gis.example.downloads import GBIF_HEADER, OBSERVATION_HEADER, SAMPLING_HEADER
from isdm_gis.surveys.read import read_sources
from isdm_gis.surveys.settings import FORMATS

THRUSH, WARBLER = "Wood Thrush", "Cerulean Warbler"
SCIENTIFIC = {THRUSH: "Hylocichla mustelina", WARBLER: "Setophaga cerulea"}
SHORT = {
    "id": "SAMPLING EVENT IDENTIFIER",
    "group": "GROUP IDENTIFIER",
    "date": "OBSERVATION DATE",
    "time": "TIME OBSERVATIONS STARTED",
    "x": "LONGITUDE",
    "y": "LATITUDE",
    "protocol": "PROTOCOL NAME",
    "duration": "DURATION MINUTES",
    "distance": "EFFORT DISTANCE KM",
    "observers": "NUMBER OBSERVERS",
    "complete": "ALL SPECIES REPORTED",
    "state": "STATE CODE",
    "edited": "LAST EDITED DATE",
    "comment": "CHECKLIST COMMENTS",
    "count": "OBSERVATION COUNT",
    "approved": "APPROVED",
    "category": "CATEGORY",
}


def checklist(number, **changes):
    usual = {
        "id": f"S{number}",
        "date": "2020-06-01",
        "time": "06:30:00",
        "x": round(-77 + number / 1000, 5),
        "y": 41,
        "protocol": "Traveling",
        "duration": 30,
        "distance": 1.5,
        "observers": 1,
        "complete": 1,
        "state": "US-PA",
        "edited": "2021-01-01 10:00:00",
        "COUNTRY CODE": "US",
    }
    return usual | changes


def report(on, species=THRUSH, **changes):
    names = {"COMMON NAME": species, "SCIENTIFIC NAME": SCIENTIFIC.get(species, f"Avis {species}")}
    fixed = {"GLOBAL UNIQUE IDENTIFIER": "URN", "HAS MEDIA": 0, "REVIEWED": 0}
    return on | names | fixed | {"count": 1, "approved": 1, "category": "species"} | changes


def tab_text(rows, header):
    cells = [{SHORT.get(key, key): value for key, value in row.items()} for row in rows]
    lines = ["\t".join(str(row.get(name, "")) for name in header) for row in cells]
    return "\n".join(["\t".join(header), *lines]) + "\n"


def write_ebird(directory, checklists, reports, stem="ebd"):
    paths = directory / f"{stem}.txt", directory / f"{stem}_sampling.txt"
    paths[0].write_text(tab_text(reports, OBSERVATION_HEADER), "utf-8")
    paths[1].write_text(tab_text(checklists, SAMPLING_HEADER), "utf-8")
    return paths


def occurrence(number, **changes):
    usual = {
        "gbifID": number,
        "species": SCIENTIFIC[THRUSH],
        "decimalLongitude": round(-77 + number / 1000, 5),
        "decimalLatitude": 41,
        "coordinateUncertaintyInMeters": 10,
        "occurrenceStatus": "PRESENT",
        "basisOfRecord": "HUMAN_OBSERVATION",
        "year": 2020,
        "month": 6,
        "day": 1,
    }
    return usual | changes


def write_gbif(path, rows):
    path.write_text(tab_text(rows, GBIF_HEADER.split(",")), "utf-8")
    return path


def dropped(layer, source=None):
    """The ledger's drops by reason, once it is known to add up."""
    ledger = pd.DataFrame(layer.attrs["ledger"])
    for _, rows in ledger.groupby("source"):
        assert rows["records"].iloc[0] == rows["records"].iloc[1:].sum()
    own = ledger[ledger["source"] == (source or ledger["source"][0])]
    if source is None:
        assert own["records"].iloc[-1] == len(layer)
    return dict(zip(own["reason"][1:-1], own["records"][1:-1], strict=True))


def read(sources, species=("bird",), columns=(), grid=None, seed=1):
    """Sources as a project reads them."""
    settings = {
        name: FORMATS[keys.get("format", "table")].parse(keys) for name, keys in sources.items()
    }
    return read_sources(
        settings,
        species,
        dict.fromkeys(sources, columns),
        grid=grid,
        within_grid=sources if grid else (),
        need_places=False,
        seed=seed,
    )
