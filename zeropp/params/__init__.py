"""What users see of a sharded parameter: gathering it, building it, reading its state."""
