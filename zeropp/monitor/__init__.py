"""What an engine reports of itself, and where that is written."""
