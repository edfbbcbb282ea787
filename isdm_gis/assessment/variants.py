"""The 14 variants of Lunt et al. (their Table 1), as changes to a project."""

from dataclasses import dataclass
from typing import Any

from isdm_gis.assessment.settings import AssessedSpecification, merged
from isdm_gis.core.errors import InputError, suggest_names
from isdm_gis.modeling.default_detection import DefaultDetection
from isdm_gis.modeling.settings import PAPER_EBIRD_EFFORT
from isdm_gis.surveys.settings import Condition

PAPER_THINNING = "1km"
EFFORT_COLUMNS = ("duration", "distance", "observers")
AS_WRITTEN = "project"
EFFORT_REFERENCE, HISTORY_REFERENCE = "R1", "R2"


@dataclass(frozen=True)
class Variant:
    name: str
    description: str
    changes: dict[str, Any]
    reference: str = EFFORT_REFERENCE
    is_user_defined: bool = False


def find_unreliable_source(project: AssessedSpecification) -> str | None:
    """The source that [compare] names, or else the one that is eBird by format or name."""
    if name := project.compare.unreliable:
        if name not in project.sources:
            hint = suggest_names(name, project.sources)
            raise InputError(f"compare.unreliable: '{name}' is not a source. {hint}")
        return name
    candidates = [
        name
        for name, source in project.sources.items()
        if "ebird" in (source.survey.format, name.casefold()) and not source.presence_only
    ]
    if len(candidates) != 1 and not project.variants:
        raise InputError(
            'name the source that the variants act on, as unreliable = "NAME" under [compare], '
            "or add [variants.NAME] sections of your own."
        )
    return candidates[0] if len(candidates) == 1 else None


def list_variants(project: AssessedSpecification) -> list[Variant]:
    """The paper's, the project as it is written, and the project's own."""
    unreliable = find_unreliable_source(project)
    paper = _build_paper_variants(project, unreliable) if unreliable else []
    reference = EFFORT_REFERENCE if paper else AS_WRITTEN
    for name in project.variants.keys() & {AS_WRITTEN, *(variant.name for variant in paper)}:
        raise InputError(f"variants.{name}: that name is taken by a built-in variant. Rename it.")
    user_changes = {AS_WRITTEN: {}, **project.variants}
    return paper + [
        Variant(name, f"[variants.{name}]" if changes else "as written", changes, reference, True)
        for name, changes in user_changes.items()
    ]


def _build_paper_variants(project: AssessedSpecification, unreliable: str) -> list[Variant]:
    source, year = project.sources[unreliable], project.compare.split_year
    reference: dict[str, Any] = {"role": "likelihood", "split_year": None, "historic_role": None}
    efforts = source.observation.effort
    if not source.survey.thin:
        reference["thin"] = PAPER_THINNING
    if source.is_ebird_checklists:
        reference["default_filters"] = True
        is_default = isinstance(source.observation, DefaultDetection)
        if is_default or not (efforts or source.observation.detection):
            reference["effort"] = PAPER_EBIRD_EFFORT
    base = {"sources": {unreliable: reference}}

    def with_keys(*changes: dict[str, Any]) -> dict[str, Any]:
        keys = {key: value for change in changes for key, value in change.items()}
        return merged(base, {"sources": {unreliable: keys}})

    def split_sources(role: str) -> dict[str, Any]:
        sources = {}
        for name, settings in project.sources.items():
            current_role = "likelihood" if name == unreliable else settings.observation.role
            allows_false_positives = not (
                current_role == "covariate"
                or settings.observation.perfect
                or settings.presence_only
            )
            if current_role != "excluded" and (allows_false_positives or role != "false-positive"):
                sources[name] = {"split_year": year, "historic_role": role}
        return merged(base, {"sources": sources})

    filtered = {*EFFORT_COLUMNS, *efforts} & {*source.survey.keep}
    if source.survey.format == "ebird":
        filtered |= {*EFFORT_COLUMNS}
    unfiltered = {"keep": dict.fromkeys(sorted(filtered), Condition())}
    unthinned, no_effort = {"thin": None}, {"effort": (), "detection": None}
    # A table need not have eBird's column of protocols, or its names for them.
    by_distance = source.survey.format == "table" and "distance" in efforts
    condition = {"distance": Condition(at_most=0)} if by_distance else {"protocol": "Stationary"}
    stationary = {"keep": condition}
    effort_variants = [
        ("R1", f"{unreliable} filtered and thinned", base),
        ("F1", "no effort filters", with_keys(unfiltered)),
        ("F2", "no thinning", with_keys(unthinned)),
        ("F3", "no effort filters or thinning", with_keys(unfiltered, unthinned)),
        ("F4", "stationary checklists only", with_keys(stationary)),
        ("F5", "no effort model", with_keys(no_effort)),
        ("F6", "no filters, thinning or effort model", with_keys(unfiltered, unthinned, no_effort)),
        ("E1", f"{unreliable} with false positives", with_keys({"role": "false-positive"})),
        ("E2", f"{unreliable} as a covariate", with_keys({"role": "covariate"})),
        ("E3", f"{unreliable} left out", with_keys({"role": "excluded"})),
    ]
    history_variants = [
        ("R2", "as R1, scored on current records", base),
        ("O1", f"records before {year} with false positives", split_sources("false-positive")),
        ("O2", f"records before {year} as a covariate", split_sources("covariate")),
        ("O3", f"records before {year} left out", split_sources("excluded")),
    ]
    return [Variant(*row) for row in effort_variants] + [
        Variant(*row, HISTORY_REFERENCE) for row in history_variants
    ]
