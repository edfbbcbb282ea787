"""The eBird Basic Dataset."""
