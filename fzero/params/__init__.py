"""The weights and buffers as the caller's function sees them during one call."""
