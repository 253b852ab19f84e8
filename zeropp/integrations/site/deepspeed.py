"""Replaces itself with zeropp. See Note [Answering to DeepSpeed's name]."""

from zeropp.integrations import facade

facade.install()
