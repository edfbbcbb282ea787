"""Errors, progress, settings, and parallel and array helpers, with no domain knowledge."""
