"""The parameters of a dialog, and how their values become files and options."""
