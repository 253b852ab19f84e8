"""Tensor parallelism: layers that torch or transformers has split, over weights that we shard."""
