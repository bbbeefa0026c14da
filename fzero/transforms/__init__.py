"""Transforms describe a run. They hold no tensors, and the executor carries them out."""
