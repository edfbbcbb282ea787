"""One reader for each survey format."""
