"""The one engine that runs every chain under every spec."""
