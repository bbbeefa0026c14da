"""Checkpoints: fzero's own format, readers for other tools' formats, and `save` and `load` on top."""
