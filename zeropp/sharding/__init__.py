"""Cutting a model into units, and keeping each rank's share of weights and gradients."""
