"""The `zeropp` command."""
