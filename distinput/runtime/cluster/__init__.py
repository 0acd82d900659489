"""Finding a Ray, or starting one."""
