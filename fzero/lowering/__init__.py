"""Turns a recipe and a tree into the static plan of one rank. Nothing here holds tensors or communicates."""
