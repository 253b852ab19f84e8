"""Driving a sharded model through forward, backward and step. Start with `runtime`."""
