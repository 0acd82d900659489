"""Getting a file's bytes: listing, ranges and decompression."""
