"""The project file, and the steps that carry a project out."""
