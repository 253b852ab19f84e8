"""Re-exports at DeepSpeed's import paths."""
