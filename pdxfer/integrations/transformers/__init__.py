"""Caches for Hugging Face transformers: one sends each layer, and one resumes from blocks."""

from pdxfer.errors import Unsupported

try:
    from pdxfer.integrations.transformers.caches import ResumedCache, SendingCache
    from pdxfer.integrations.transformers.specs import spec_of
except ImportError as error:
    raise Unsupported(
        f"This needs transformers 5.19 or newer ({error}). Install pdxfer with its demo extra."
    ) from error

__all__ = ["ResumedCache", "SendingCache", "spec_of"]
