"""Filtering, deduplication, thinning and aggregation of survey records."""
