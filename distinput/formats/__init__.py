"""File formats: each turns a range of one file into blocks of records."""
