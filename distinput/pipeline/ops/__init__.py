"""The sources and operations."""
