"""Pure planning: shapes and settings go in, and records of who holds and sends what come out."""
