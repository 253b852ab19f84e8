"""Long sequences: cutting them among ranks (Ulysses), and into tiles on one rank."""
