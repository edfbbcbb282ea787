"""The steps that an output directory holds, their dependencies, and their publication."""

import json
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from isdm_gis.assessment.settings import ValidationSettings
from isdm_gis.assessment.variants import list_variants
from isdm_gis.core.errors import InputError, format_names
from isdm_gis.core.progress import emit_notice
from isdm_gis.modeling.inputs import need_places
from isdm_gis.planning.results import remove_outdated_plan
from isdm_gis.planning.settings import PlanningSettings
from isdm_gis.storage import atomic
from isdm_gis.storage.atomic import (
    compute_checksum,
    lock_directory,
    to_directory_name,
    translate_write_errors,
)
from isdm_gis.storage.cache import Cache, use_cache
from isdm_gis.storage.hashing import (
    InputSnapshot,
    compute_cache_key,
    list_input_files,
    use_snapshot,
)
from isdm_gis.storage.layout import OutputLayout
from isdm_gis.workflow.executor import Executor, connect_to_cluster
from isdm_gis.workflow.project import Project, ProjectFile

COVARIATES, OBSERVATIONS, COMMUNITY = "covariates", "observations", "community"
VALIDATION, COMPARISON = "validation", "comparison"
SPECIES, HELD_OUT = "species ", "held-out scores of "  # followed by the species' directory
NON_FIT_KEYS = {"species", "overrides", "variants", "compare", "planning", "validation"}
# The maps, fits and cache entries of a step with an older version can reveal records.
STEP_VERSION = 2


def get_step_name(kind: str, species: str) -> str:
    return kind + to_directory_name(species)


@dataclass(frozen=True)
class Steps:
    """`projects` are by species."""

    file: ProjectFile
    projects: Mapping[str, Project]

    @classmethod
    def open(cls, project: Path | str) -> Self:
        file = ProjectFile.open(Path(project))
        return cls(file, file.by_species())

    @cached_property
    def common(self) -> str:
        """The species whose covariates are shared, preferably one without overrides."""
        return min(self.projects, key=lambda species: self.projects[species] != self.file.project)

    @property
    def planning(self) -> PlanningSettings | None:
        return self.projects[self.common].planning

    def has_own_covariates(self, species: str) -> bool:
        return self.projects[species].rasters != self.projects[self.common].rasters

    def writes_covariates(self, species: str) -> bool:
        """The shared stack has the years of the species that were read, and may lack another's."""
        is_yearly = self.projects[species].is_yearly and len(self.projects) > 1
        return is_yearly or self.has_own_covariates(species)

    def capture_inputs(self) -> InputSnapshot:
        """Without the files of [planning], which a plan reads and keys after the fits."""
        projects = [*self.projects.values(), *(self._user_variants or ())]
        return InputSnapshot.capture([p.model_copy(update={"planning": None}) for p in projects])

    def compute_keys(self) -> dict[str, str]:
        """Return each step's hash of its settings and the current content of its inputs."""
        fits = {species: self._compute_fit_key(species) for species in self.projects}
        scores = {
            species: compute_cache_key(fits[species], project.validation or ValidationSettings())
            for species, project in self.projects.items()
        }
        common = self.projects[self.common]
        keys = {
            COVARIATES: compute_cache_key(common.rasters, fits if common.is_yearly else None),
            OBSERVATIONS: compute_cache_key(fits),
            **{get_step_name(SPECIES, species): key for species, key in fits.items()},
            **{get_step_name(HELD_OUT, species): key for species, key in scores.items()},
            VALIDATION: compute_cache_key(scores),
        }
        if common.model.community:
            keys[COMMUNITY] = compute_cache_key(fits)
        if self._user_variants is not None:
            settings = [(p.compare, p.variants.keys(), p.sources) for p in self.projects.values()]
            keys[COMPARISON] = compute_cache_key(keys[VALIDATION], settings, self._user_variants)
        return keys

    @cached_property
    def _user_variants(self) -> list[Project] | None:
        """None if one is invalid, which only isdm compare reports."""
        try:
            return [
                self.file.changed(species, variant.changes, variant.name).model_copy(
                    update={"planning": None}
                )
                for species, project in self.projects.items()
                for variant in list_variants(project)
                if variant.is_user_defined
            ]
        except InputError:
            return None

    def _compute_fit_key(self, species: str) -> str:
        project = self.projects[species]
        settings = {key: value for key, value in project if key not in NON_FIT_KEYS}
        settings |= {"sources": project.used_sources, "submodels": project.get_submodels(species)}
        settings |= {"species": project.species} if project.model.community else {}
        return compute_cache_key(
            species, settings, need_places(project), self.writes_covariates(species)
        )


@dataclass
class OutputDirectory:
    """`records` has, by step, its key, the checksums of its files, and its notes.

    `keys` has the key of each step that the project has now, computed before any input is read.
    """

    path: Path
    steps: Steps
    overwrite: bool
    temporary_directory: Path
    executor: Executor
    records: dict[str, dict[str, Any]]
    keys: dict[str, str]
    changed: bool = False
    replanning: bool = False
    _superseded_steps: dict[str, Path] = field(default_factory=dict)

    @property
    def layout(self) -> OutputLayout:
        return OutputLayout(self.path)

    def get_current_notes(self, step: str) -> dict[str, Any] | None:
        """Return the step's notes if its key is current and all its files are unmodified."""
        record = self.records.get(step)
        if not record or record["key"] != self.keys.get(step):
            return None
        files = {self.path / name: checksum for name, checksum in record["files"].items()}
        is_intact = all(
            file.is_file() and compute_checksum(file) == checksum
            for file, checksum in files.items()
        )
        return record["notes"] if is_intact else None

    @contextmanager
    def stage(self, step: str, **notes: Any) -> Iterator[Path]:
        """Yield a staging directory with this one's layout, and publish it as `step`."""
        with atomic.make_staging_directory(
            self.temporary_directory, destination=self.path
        ) as staging:
            yield staging
        self.publish(step, staging, **notes)

    def publish(self, step: str, staging: Path, **notes: Any) -> None:
        """Replace the step's files by those in `staging`."""
        new = atomic.StagedFiles.from_directory(staging, self.path)
        names = {
            self._get_relative_name(file): checksum for file, checksum in new.checksums.items()
        }
        if (record := self.records.get(step)) and record["key"] == self.keys.get(step):
            old = [file for file in self._list_files(step) if file not in new.checksums]
        else:
            old = []
        atomic.check_writable([*new.changes, *old], overwrite=self.overwrite)
        if not self.changed:
            self.begin_changes()
            # Identical files may have been superseded just now.
            new = atomic.StagedFiles.from_directory(staging, self.path)
        with translate_write_errors(self.path):
            # The record goes first, so that no file is ever there without one.
            self.records[step] = {
                "key": self.keys.get(step),
                "files": names,
                "notes": notes,
                "version": STEP_VERSION,
            }
            self._save_records()
            new.publish(old)
        if not notes.get("failure"):
            self._superseded_steps.pop(step, None)
            for root in (self.layout.superseded, self.layout.superseded_private):
                atomic.remove_files([root / name for name in names], root)
        if step.startswith(SPECIES):
            remove_outdated_plan(self.layout, quietly=self.replanning)

    def amend(self, step: str, path: Path, content: bytes) -> None:
        """Replace one file of a current step, and keep the step current."""
        record = self.records.get(step)
        if not record or record["key"] != self.keys.get(step) or path.read_bytes() == content:
            return
        with atomic.write_file_atomically(path, overwrite=False) as staging:
            staging.write_bytes(content)
            record["files"][self._get_relative_name(path)] = compute_checksum(staging)
            self._save_records()

    def begin_changes(self) -> None:
        """Supersede the steps of other inputs or settings, before the first new file arrives."""
        if self.changed:
            return
        layout, records = self.layout, self.records
        stale = {
            step: self._list_files(step)
            for step in records
            if records[step]["key"] != self.keys.get(step)
        }
        index = list(filter(atomic.is_unmodified_output, [layout.report]))
        sources = list(dict.fromkeys(file for files in stale.values() for file in files))
        atomic.check_writable([*index, *sources], overwrite=False)
        self.changed = True
        is_private = layout.version_1_cache.exists() or any(
            record["version"] != STEP_VERSION for record in records.values()
        )
        destination = layout.superseded_private if is_private else layout.superseded
        with translate_write_errors(self.path):
            atomic.remove_files(index, self.path)
            if is_private:
                if layout.superseded.exists():
                    shutil.copytree(layout.superseded, destination, dirs_exist_ok=True)
                for directory in filter(Path.exists, (layout.superseded, layout.version_1_cache)):
                    shutil.rmtree(directory)
            for file in sources:
                if not file.is_relative_to(layout.observations):
                    target = destination / self._get_relative_name(file)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    file.replace(target)
            atomic.remove_files(sources, self.path)
            self.records = {step: records[step] for step in records if step not in stale}
            self._save_records()
        self._superseded_steps = {s: destination for s in stale if stale[s] and s != OBSERVATIONS}
        remove_outdated_plan(self.layout, quietly=self.replanning)

    def validate_input_paths(self) -> None:
        """Raise InputError if an input is an earlier result, which this run would replace."""
        root = self.path.resolve()
        written = {name for record in self.records.values() for name in record["files"]}
        species_directories = {
            step.removeprefix(SPECIES) for step in self.records if step.startswith(SPECIES)
        }
        for file in list_input_files(list(self.steps.projects.values())):
            if (resolved := file.resolve()).is_relative_to(root):
                inside = resolved.relative_to(root)
                if inside.as_posix() in written or (
                    inside.parts[0] in species_directories and atomic.is_unmodified_output(resolved)
                ):
                    raise InputError(
                        f"{file} is an input, and this run would replace it. Choose another "
                        "output directory."
                    )

    @property
    def has_stale_steps(self) -> bool:
        return any(record["key"] != self.keys.get(step) for step, record in self.records.items())

    def announce_superseded(self) -> None:
        for destination in set(self._superseded_steps.values()):
            emit_notice(
                f"These were made from other inputs or settings, and have been moved to "
                f"{destination}: {format_names(sorted(self._superseded_steps))}."
            )

    def _get_relative_name(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()

    def _list_files(self, step: str) -> list[Path]:
        """List its unmodified files. A species' include those that other commands added."""
        files: Iterable[Path] = (self.path / name for name in self.records[step]["files"])
        if step.startswith(SPECIES):
            files = {*files, *(self.path / step.removeprefix(SPECIES)).rglob("*")}
        # The record may have come with another user's directory.
        inside = (file for file in files if ".." not in file.parts[len(self.path.parts) :])
        return sorted(
            f for f in inside if f.is_relative_to(self.path) and atomic.is_unmodified_output(f)
        )

    def _save_records(self) -> None:
        file = self.layout.manifest
        file.parent.mkdir(exist_ok=True)
        (draft := self.temporary_directory / file.name).write_text(
            json.dumps(self.records, indent=1)
        )
        draft.replace(file)


@contextmanager
def open_output_directory(
    path: Path | str | None, steps: Steps, overwrite: bool = False, scheduler: str | None = None
) -> Iterator[OutputDirectory]:
    """Lock `path`, or else a temporary directory, which for a cluster is beside the project."""
    with ExitStack() as stack:
        if path is None:
            parent = steps.file.path.parent if scheduler else None
            path = stack.enter_context(tempfile.TemporaryDirectory(prefix=".isdm-", dir=parent))
        path, start_time = Path(path).absolute(), time.time()
        stack.enter_context(lock_directory(path))
        client = stack.enter_context(connect_to_cluster(scheduler))
        cache = Cache(OutputLayout(path).cache, OutputLayout(path).record_cache)
        stack.callback(
            atomic.remove_empty_directories, [cache.directory, cache.records_directory], path
        )
        with translate_write_errors(path):
            temporary_directory = Path(stack.enter_context(atomic.make_temporary_directory(path)))
        stack.enter_context(use_cache(cache))
        snapshot = steps.capture_inputs()
        stack.enter_context(use_snapshot(snapshot))
        keys = steps.compute_keys()
        previous_entries, executor = (
            cache.list_entries(),
            Executor(cache, temporary_directory, client),
        )
        output = OutputDirectory(
            path, steps, overwrite, temporary_directory, executor, _read_records(path), keys
        )
        output.validate_input_paths()
        try:
            yield output
            if changed_files := snapshot.find_changed_files():
                emit_notice(
                    f"{format_names(changed_files)} changed during this command. The results are "
                    "of the earlier content. Run the command again to update them."
                )
        except InputError:
            for entry in () if output.changed else cache.list_entries() - previous_entries:
                entry.unlink(missing_ok=True)  # bad input leaves the directory unchanged
            raise
        finally:
            output.announce_superseded()
            with suppress(OSError):
                cache.trim(used_since=start_time - 2)


def _read_records(path: Path) -> dict[str, dict[str, Any]]:
    try:
        records = json.loads(OutputLayout(path).manifest.read_bytes())
        return {
            step: {
                "key": record["key"],
                "files": dict(record["files"]),
                "notes": dict(record["notes"]),
                "version": record.get("version"),
            }
            for step, record in records.items()
        }
    except OSError, ValueError, KeyError, TypeError, AttributeError:
        return {}
