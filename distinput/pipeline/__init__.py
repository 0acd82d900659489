"""Pipelines: the plan, its operations and how they run in one process. Nothing here knows Ray."""
