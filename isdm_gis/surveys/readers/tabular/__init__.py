"""Delimited text, workbooks and point layers."""
