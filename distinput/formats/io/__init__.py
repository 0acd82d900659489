"""Getting a file's bytes: listing, ranges, the disk cache and decompression."""
