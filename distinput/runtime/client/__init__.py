"""The reader's side: fetching steps, and knowing what has been consumed."""
