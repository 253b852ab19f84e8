"""From a DeepSpeed config, as a dict or as text, to frozen and typed settings."""

from zeropp.config.reader import ConfigSource, read_config
from zeropp.config.review import load_config
from zeropp.config.schema import Config

__all__ = ["Config", "ConfigSource", "load_config", "read_config"]
