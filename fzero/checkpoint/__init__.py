"""Checkpoints: fzero's own format, readers for other tools' formats, and `save` and `load` on top."""

from fzero.checkpoint.live import aggregate
from fzero.checkpoint.loading import load, resume
from fzero.checkpoint.saving import save

__all__ = ["aggregate", "load", "resume", "save"]
