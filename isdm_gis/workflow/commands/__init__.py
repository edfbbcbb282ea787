"""One module for each command that acts on a project or its results."""
