"""What actors and readers tell each other, and the state that they keep of it."""
