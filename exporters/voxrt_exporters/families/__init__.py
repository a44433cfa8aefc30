"""A family reads a checkpoint and yields graph specs. It knows no target."""
