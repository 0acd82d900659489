"""The Ray runtime: the actors, and the path from them to the trainer."""
