"""Language models in, from a Hugging Face config.json and the safetensors beside it."""

from npulab.frontends.config.loading import from_config

__all__ = ["from_config"]
