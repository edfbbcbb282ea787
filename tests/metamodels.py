"""Small projects with sub-models, and their models before sampling."""

from isdm_gis.modeling.model import Model
from isdm_gis.workflow.inputs import Reader
from isdm_gis.workflow.project import ProjectFile


def prepared(project):
    ((species, one),) = ProjectFile.open(project).by_species().items()
    return Model.from_inputs(species, Reader([(species, one)]).inputs(one))


def edited(project, old, new, name="edited.toml"):
    text = project.read_text(encoding="utf-8")
    assert old in text
    project.with_name(name).write_text(text.replace(old, new), encoding="utf-8")
    return project.with_name(name)
