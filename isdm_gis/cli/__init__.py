"""The isdm command: parse, call, print."""
