"""Simulated surveys in the download formats of eBird, the Breeding Bird Survey and GBIF."""

from pathlib import Path

import numpy as np
import pandas as pd

from isdm_gis.example.landscape import SPECIES
from isdm_gis.example.surveys import RUN_HOURS, format_time

TAXON = (
    "CATEGORY,TAXON CONCEPT ID,COMMON NAME,SCIENTIFIC NAME,SUBSPECIES COMMON NAME,"
    "SUBSPECIES SCIENTIFIC NAME,EXOTIC CODE,OBSERVATION COUNT,BREEDING CODE,BREEDING CATEGORY,"
    "BEHAVIOR CODE,AGE/SEX"
)
CHECKLIST = (
    "COUNTRY,COUNTRY CODE,STATE,STATE CODE,COUNTY,COUNTY CODE,IBA CODE,BCR CODE,USFWS CODE,"
    "ATLAS BLOCK,LOCALITY,LOCALITY ID,LOCALITY TYPE,LATITUDE,LONGITUDE,OBSERVATION DATE,"
    "TIME OBSERVATIONS STARTED,OBSERVER ID,OBSERVER ORCID ID,SAMPLING EVENT IDENTIFIER,"
    "OBSERVATION TYPE,PROTOCOL NAME,PROTOCOL CODE,PROJECT NAMES,PROJECT IDENTIFIERS,"
    "DURATION MINUTES,EFFORT DISTANCE KM,EFFORT AREA HA,NUMBER OBSERVERS,ALL SPECIES REPORTED,"
    "GROUP IDENTIFIER"
)
SAMPLING_HEADER = f"LAST EDITED DATE,{CHECKLIST},CHECKLIST COMMENTS".split(",")
OBSERVATION_HEADER = (
    f"GLOBAL UNIQUE IDENTIFIER,LAST EDITED DATE,TAXONOMIC ORDER,{TAXON},{CHECKLIST},"
    "HAS MEDIA,APPROVED,REVIEWED,REASON,CHECKLIST COMMENTS,SPECIES COMMENTS"
).split(",")
PROTOCOL_CODES = {"Incidental": "P20", "Stationary": "P21", "Traveling": "P22"}
AREA = {"CountryNum": 999, "StateNum": 99}
# Heard at every fifth stop, so that each run has a row, as real ones do.
COMMON_BIRD = ("Roadside Sparrow", "Fictornis vulgaris", 99030)
EVERY_NTH_RUN_IS_REJECTED = 25
GBIF_HEADER = (
    "gbifID,datasetKey,occurrenceID,kingdom,phylum,class,order,family,genus,species,"
    "infraspecificEpithet,taxonRank,scientificName,verbatimScientificName,"
    "verbatimScientificNameAuthorship,countryCode,locality,stateProvince,occurrenceStatus,"
    "individualCount,publishingOrgKey,decimalLatitude,decimalLongitude,"
    "coordinateUncertaintyInMeters,coordinatePrecision,elevation,elevationAccuracy,depth,"
    "depthAccuracy,eventDate,day,month,year,taxonKey,speciesKey,basisOfRecord,institutionCode,"
    "collectionCode,catalogNumber,recordNumber,identifiedBy,dateIdentified,license,rightsHolder,"
    "recordedBy,typeStatus,establishmentMeans,lastInterpreted,mediaType,issue"
)


def write_ebird(directory: Path, checklists: pd.DataFrame, rng: np.random.Generator) -> None:
    """Write ebd.txt and ebd_sampling.txt, with shared checklists, subspecies and counts of X."""
    shared = (checklists["observers"] > 1) & (rng.random(len(checklists)) < 0.2)
    grouped = checklists.assign(group=_format_ids("G", checklists.index).where(shared))
    copies = pd.concat([grouped, grouped[shared]])
    events = _build_events(copies).reset_index(drop=True)
    observations = []
    for species in SPECIES:
        counts = copies[species.name].to_numpy()
        rows, counts = events[counts > 0], counts[counts > 0]
        subspecies = rng.random(len(rows)) < 0.05
        taxon = {
            "TAXONOMIC ORDER": species.aou,
            "CATEGORY": np.where(subspecies, "issf", "species"),
            "COMMON NAME": species.name,
            "SCIENTIFIC NAME": species.scientific_name,
            "SUBSPECIES COMMON NAME": np.where(subspecies, f"{species.name} (Northern)", ""),
            "SUBSPECIES SCIENTIFIC NAME": np.where(
                subspecies, f"{species.scientific_name} borealis", ""
            ),
            "OBSERVATION COUNT": np.where(rng.random(len(rows)) < 0.03, "X", counts.astype(str)),
            "HAS MEDIA": 0,
            "APPROVED": 1,
            "REVIEWED": 0,
        }
        observations.append(rows.assign(**taxon))
    ebd = pd.concat(observations, ignore_index=True)
    ebd["GLOBAL UNIQUE IDENTIFIER"] = _format_ids("URN:Simulated:OBS", ebd.index)
    write_tsv(ebd, OBSERVATION_HEADER, directory / "ebd.txt")
    write_tsv(events, SAMPLING_HEADER, directory / "ebd_sampling.txt")


def write_tsv(table: pd.DataFrame, header: list[str], path: Path) -> None:
    table.reindex(columns=header).to_csv(path, sep="\t", index=False, lineterminator="\n")


def _format_ids(prefix: str, numbers: pd.Index) -> pd.Index:
    return prefix + (numbers + 1001).astype(str)


def _build_events(checklists: pd.DataFrame) -> pd.DataFrame:
    serial = pd.RangeIndex(len(checklists))
    protocol = checklists["protocol"]
    return pd.DataFrame(
        {
            "LAST EDITED DATE": checklists["date"].dt.strftime("%Y-%m-%d 20:00:00"),
            "COUNTRY": "Simulated",
            "COUNTRY CODE": "ZZ",
            "STATE CODE": "ZZ-01",
            "LOCALITY ID": _format_ids("L", checklists.index),
            "LOCALITY TYPE": "P",
            "LATITUDE": checklists["latitude"],
            "LONGITUDE": checklists["longitude"],
            "OBSERVATION DATE": checklists["date"],
            "TIME OBSERVATIONS STARTED": format_time(checklists["time"], "%H:%M:%S"),
            "OBSERVER ID": _format_ids("obsr", serial % 97),
            "SAMPLING EVENT IDENTIFIER": _format_ids("S", serial),
            "OBSERVATION TYPE": protocol,
            "PROTOCOL NAME": protocol,
            "PROTOCOL CODE": protocol.map(PROTOCOL_CODES),
            "DURATION MINUTES": checklists["duration"]
            .where(protocol != "Incidental")
            .astype("Int64"),
            "EFFORT DISTANCE KM": checklists["distance"].where(protocol == "Traveling"),
            "NUMBER OBSERVERS": checklists["observers"],
            "ALL SPECIES REPORTED": checklists["complete"].astype(int),
            "GROUP IDENTIFIER": checklists["group"],
        }
    )


def write_bbs(directory: Path, stops: pd.DataFrame) -> None:
    taxa = [
        *((species.name, species.scientific_name, species.aou) for species in SPECIES),
        COMMON_BIRD,
    ]
    stops = stops.assign(**{COMMON_BIRD[0]: (stops["stop"] % 5 == 0).astype(int)})
    first = stops[stops["stop"] == 1].reset_index(drop=True)
    runs = pd.DataFrame(
        {"RouteDataID": first.index + 1, **AREA, "Route": first["route"], "RPID": 101}
    ).assign(Year=first["date"].dt.year)
    counts = pd.concat(_build_counts(runs, stops[name], aou) for name, _, aou in taxa)
    tables = {
        "fifty1": counts.sort_values(["RouteDataID", "AOU"]),
        "weather": _build_weather(runs, first, counts.groupby("RouteDataID").size().to_numpy()),
        "routes": _build_routes(first.drop_duplicates("route")),
        "stops": _build_locations(stops.drop_duplicates(["route", "stop"]), Stop="stop"),
        "SpeciesList": pd.DataFrame(
            [(aou, name, *scientific.split()) for name, scientific, aou in taxa],
            columns=["AOU", "English_Common_Name", "Genus", "Species"],
        ),
    }
    for name, table in tables.items():
        table.to_csv(directory / f"{name}.csv", index=False, na_rep="NULL", lineterminator="\n")


def _build_counts(runs: pd.DataFrame, counts: pd.Series, aou: int) -> pd.DataFrame:
    by_stop = pd.DataFrame(counts.to_numpy().reshape(len(runs), -1))
    by_stop.columns = pd.Index([f"Stop{stop + 1}" for stop in range(by_stop.shape[1])])
    return runs.assign(AOU=aou).join(by_stop)[by_stop.any(axis=1)]


def _build_weather(runs: pd.DataFrame, first: pd.DataFrame, species: object) -> pd.DataFrame:
    accepted = (runs["RouteDataID"] % EVERY_NTH_RUN_IS_REJECTED > 0).astype(int)
    return runs.assign(
        Month=first["date"].dt.month,
        Day=first["date"].dt.day,
        ObsN=runs["Route"],
        TotalSpp=species,
        StartTemp=12,
        EndTemp=20,
        TempScale="C",
        StartWind=5 - 4 * accepted,
        EndWind=2,
        StartSky=1,
        EndSky=1,
        StartTime=format_time(first["time"], "%H%M"),
        EndTime=format_time(first["time"] + RUN_HOURS, "%H%M"),
        Assistant=None,
        QualityCurrentID=accepted,
        RunType=accepted,
    )


def _build_locations(stops: pd.DataFrame, **extra_columns: str) -> pd.DataFrame:
    columns = {"Route": "route", **extra_columns, "Latitude": "latitude", "Longitude": "longitude"}
    return pd.DataFrame({**AREA, **{header: stops[name] for header, name in columns.items()}})


def _build_routes(starts: pd.DataFrame) -> pd.DataFrame:
    routes = _build_locations(starts)
    routes.insert(3, "RouteName", "SIMULATED " + routes["Route"].astype(str))
    routes.insert(4, "Active", 1)
    return routes.assign(Stratum=99, BCR=99, RouteTypeID=1, RouteTypeDetailID=1)


def write_gbif(path: Path, sightings: pd.DataFrame) -> None:
    presences = pd.concat(
        (
            sightings.assign(species=species.scientific_name, counts=sightings[species.name]).query(
                "counts > 0"
            )
            for species in SPECIES
        ),
        ignore_index=True,
    )
    records = {
        "gbifID": presences.index + 1,
        "datasetKey": "simulated",
        "kingdom": "Animalia",
        "class": "Aves",
        "species": presences["species"],
        "taxonRank": "SPECIES",
        "scientificName": presences["species"],
        "countryCode": "ZZ",
        "occurrenceStatus": "PRESENT",
        "individualCount": presences["counts"],
        "decimalLatitude": presences["latitude"],
        "decimalLongitude": presences["longitude"],
        "coordinateUncertaintyInMeters": presences["uncertainty"],
        "eventDate": presences["date"],
        **{part: getattr(presences["date"].dt, part) for part in ("day", "month", "year")},
        "basisOfRecord": "HUMAN_OBSERVATION",
        "license": "CC0_1_0",
    }
    write_tsv(pd.DataFrame(records), GBIF_HEADER.split(","), path)
