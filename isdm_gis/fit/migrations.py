"""The metadata of earlier formats of fit.nc, in today's."""

from typing import Any

type Json = dict[str, Any]


def migrate_metadata(metadata: Json, version: int) -> Json:
    return _migrate_from_1(metadata) if version == 1 else metadata


def _migrate_from_1(metadata: Json) -> Json:
    """Designs become lists of terms, and each source names its likelihood."""
    metadata["predictors"] = {"occupancy": _migrate_design(metadata.pop("design"))}
    metadata["projected_crs"] = metadata.pop("plane")
    metadata["relative_reason"] = metadata.pop("why_relative")
    supports = [
        source["support"] or 0
        for source in metadata["sources"].values()
        if source["role"] != "presence-only"
    ]
    for source in metadata["sources"].values():
        design, means = source.pop("detection_design"), source["effort_means"]
        predictor = design and _migrate_design(design)
        likelihood: Json = {"kind": "perfect"}
        if means:
            columns = [
                {
                    "label": name,
                    "factors": [{"kind": "scaled", "expression": f"`{name}`", "scale": m}],
                }
                for name, m in means.items()
            ]
            predictor = {"names": list(means), "terms": [{"kind": "effort", "columns": columns}]}
        if source["role"] == "presence-only":
            likelihood = {"kind": "presence-only"}
        elif predictor:
            options = {"has_false_positives": source["role"] == "false-positive"}
            likelihood = {"kind": "occupancy", "uses_effort": bool(means), **options}
        has_offset = (source["support"] or 0) > min(supports, default=0)
        source["observation"] = {
            "likelihood": likelihood,
            "predictor": predictor,
            "has_offset": has_offset,
        }
    return metadata


def _migrate_design(design: Json) -> Json:
    terms: list[Json] = [{"kind": "linear", "columns": []}]
    for column in design["columns"]:
        for factor in column["factors"]:
            if factor["kind"] == "level":
                factor["levels"] = factor.pop("known")
        migrated = {"label": column["term"], "factors": column["factors"]}
        if sign := column["sign"]:
            terms.append({"kind": "signed", "sign": sign, "columns": [migrated], **migrated})
        else:
            terms[0]["columns"].append(migrated)
    for smooth in design["smooths"]:
        if smooth["kind"] == "spatial":
            smooth |= {"kind": "gp", "basis_indices": smooth["waves"], "has_exterior_column": True}
        else:
            smooth["kind"] = "tp"
    terms = [term for term in terms if term["columns"]] + design["smooths"]
    return {"names": design["names"], "terms": terms}
