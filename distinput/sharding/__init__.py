"""Sharding: which worker runs what, and which replica gets which rows. Nothing here knows Ray."""
