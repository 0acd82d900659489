"""The workers and buffers, and the supervisor that keeps them running."""
