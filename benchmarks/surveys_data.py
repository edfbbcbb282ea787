"""Simulated inputs of the survey benchmarks: an eBird download, and a table of checklists."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

TAXA = 400
ROWS_A_CHECKLIST = 15
BYTES_A_ROW = 372
CHECKLISTS_AT_ONCE = 30_000
WEST, SOUTH, EAST, NORTH = -80.5, 39.7, -74.7, 42.0
TAXON_FIELDS = (
    "GLOBAL UNIQUE IDENTIFIER|LAST EDITED DATE|TAXONOMIC ORDER|CATEGORY|TAXON CONCEPT ID|"
    "COMMON NAME|SCIENTIFIC NAME|SUBSPECIES COMMON NAME|SUBSPECIES SCIENTIFIC NAME|EXOTIC CODE|"
    "OBSERVATION COUNT|BREEDING CODE|BREEDING CATEGORY|BEHAVIOR CODE|AGE/SEX"
)
CHECKLIST_FIELDS = (
    "COUNTRY|COUNTRY CODE|STATE|STATE CODE|COUNTY|COUNTY CODE|IBA CODE|BCR CODE|USFWS CODE|"
    "ATLAS BLOCK|LOCALITY|LOCALITY ID|LOCALITY TYPE|LATITUDE|LONGITUDE|OBSERVATION DATE|"
    "TIME OBSERVATIONS STARTED|OBSERVER ID|OBSERVER ORCID ID|SAMPLING EVENT IDENTIFIER|"
    "OBSERVATION TYPE|PROTOCOL NAME|PROTOCOL CODE|PROJECT NAMES|PROJECT IDENTIFIERS|"
    "DURATION MINUTES|EFFORT DISTANCE KM|EFFORT AREA HA|NUMBER OBSERVERS|ALL SPECIES REPORTED|"
    "GROUP IDENTIFIER"
)
OBSERVATION_HEADER = (
    f"{TAXON_FIELDS}|{CHECKLIST_FIELDS}|HAS MEDIA|APPROVED|REVIEWED|REASON|CHECKLIST COMMENTS|"
    "SPECIES COMMENTS|"
).split("|")
SAMPLING_HEADER = f"LAST EDITED DATE|{CHECKLIST_FIELDS}|CHECKLIST COMMENTS|".split("|")
COMMENTS = ["", "", "", 'Light rain, 2" of mud on the trail', "Clear, 12 °C, calm. " * 6]


def common_name(rank: int) -> str:
    return f"Simulated Bird {rank}"


def checklists(count: int, rng: np.random.Generator, first_id: int = 0) -> pd.DataFrame:
    """Half are at 5,000 hotspots, some very popular; the others at places of their own."""
    hotspots = np.random.default_rng(0).uniform((WEST, SOUTH), (EAST, NORTH), (5000, 2))
    hotspot = (5000 * rng.random(count) ** 3).astype(int)
    own = rng.random(count) < 0.5
    place = np.where(
        own[:, None], rng.uniform((WEST, SOUTH), (EAST, NORTH), (count, 2)), hotspots[hotspot]
    )
    number = 10_000_000 + first_id + np.arange(count)
    protocol = rng.choice(["Traveling", "Stationary", "Incidental"], count, p=[0.55, 0.33, 0.12])
    return pd.DataFrame(
        {
            "checklist_id": _join("", "S", number).to_pandas(),
            "locality_id": _join("", "L", np.where(own, number, hotspot)).to_pandas(),
            "longitude": place[:, 0].round(7),
            "latitude": place[:, 1].round(7),
            "date": np.datetime64("2015-01-01") + rng.integers(0, 3650, count),
            "time": rng.integers(300, 1200, count),
            "protocol": protocol,
            "duration": rng.gamma(1.2, 60, count).astype(int) + 1,
            "distance": np.where(protocol == "Traveling", rng.gamma(1.2, 2.5, count).round(3), 0),
            "observers": rng.geometric(0.65, count),
        }
    )


def write_checklist_table(path: Path, count: int) -> None:
    """A CSV of checklists with one species, "bird"."""
    rng = np.random.default_rng(2)
    table = checklists(count, rng)
    birds = rng.poisson(0.2, count)
    table = table.assign(
        date=table["date"].astype("date32[pyarrow]"), bird=np.minimum(birds, 1), bird_count=birds
    )
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(pa.table(table), path, options)


def write_download(observations: Path, sampling: Path, gigabytes: float) -> None:
    """A Basic Dataset of this size in the 2025 layout, and its sampling file."""
    rng = np.random.default_rng(1)
    total = int(gigabytes * 1e9 / BYTES_A_ROW / ROWS_A_CHECKLIST)
    # The commonest species is on half of all checklists, as in a state's real extract.
    chance = np.exp(-np.arange(TAXA) / 30)
    chance = (chance * ROWS_A_CHECKLIST / chance.sum()).astype(np.float32)
    taxa = pa.array(
        f"{20_000 + rank}\tspecies\tavibase-{rank * 7919:08X}\t{common_name(rank)}\t"
        f"Avis simulata{rank}\t\t\t"
        for rank in range(TAXA)
    )
    with observations.open("wb") as ebd, sampling.open("wb") as events:
        ebd.write("\t".join(OBSERVATION_HEADER).encode() + b"\n")
        events.write("\t".join(SAMPLING_HEADER).encode() + b"\n")
        start = 0
        while ebd.tell() < gigabytes * 1e9:
            count = min(CHECKLISTS_AT_ONCE, total)
            edited, fields = _checklist_fields(checklists(count, rng, start), start, rng)
            comment = pa.array(COMMENTS).take(rng.integers(0, len(COMMENTS), count))
            _write(events, edited, fields, comment)
            taxon, on = np.nonzero(rng.random((TAXA, count), np.float32) < chance[:, None])
            birds = pa.array(["X", *map(str, range(1, 40))]).take(rng.geometric(0.3, len(on)) % 40)
            serial = start * 20 + 10**9 + np.arange(len(on))
            urn = _join("", "URN:CornellLabOfOrnithology:EBIRD:OBS", serial)
            head = (urn, edited.take(on), taxa.take(taxon), birds, "\t\t\t")
            _write(ebd, *head, fields.take(on), "0\t1\t0\t", comment.take(on), "")
            start += count


def _checklist_fields(table, start, rng):
    count = len(table)
    # One checklist in ten is the second copy of a shared one.
    pair = (start + np.arange(count)) // 2
    shared = pair % 5 == 0
    copy = table.iloc[np.where(shared, np.arange(count) // 2 * 2, np.arange(count))]
    date = pa.array(copy["date"]).cast(pa.date32())
    protocol = pa.array(copy["protocol"]).cast(pa.string())
    travelled = pc.equal(protocol, "Traveling")
    fields = _join(
        "\t",
        "United States\tUS\tPennsylvania\tUS-PA\tLancaster",
        _join("", "US-PA-", 100 + ((copy["longitude"] - WEST) * 10).astype(int)),
        "\t28\t\t\tCreek Road Nature Preserve",
        copy["locality_id"],
        "H",
        copy["latitude"],
        copy["longitude"],
        date,
        pa.array(copy["time"].to_numpy(np.int32) * 60).cast(pa.time32("s")),
        _join("", "obsr", rng.integers(100_000, 130_000, count)),
        "",
        table["checklist_id"],
        protocol,
        protocol,
        pc.if_else(travelled, "P22", "P21"),
        "\t",
        copy["duration"],
        pc.if_else(travelled, _join("", copy["distance"]), ""),
        "",
        copy["observers"],
        (rng.random(count) < 0.88).astype(int),
        pc.if_else(shared, _join("", "G", 1_000_000 + pair), ""),
    )
    return _join(" ", date, "21:14:07.123456"), fields


def _join(separator, *parts):
    texts = [part if isinstance(part, str) else pa.array(part).cast(pa.string()) for part in parts]
    return pc.binary_join_element_wise(*texts, separator)


def _write(file, *fields):
    lines = _join("\t", *fields, "\n")
    file.write(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()])
