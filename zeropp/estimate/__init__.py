"""A rank's memory and bytes a step, and the settings that fit. Only `modules` imports torch."""
