"""Where flat tensors live: device memory, host memory or swap files."""
