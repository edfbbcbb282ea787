"""Reading and writing the file formats of survey tables."""
