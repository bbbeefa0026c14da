"""Plain data: trees, sharding specs and the flat units that leaves are packed into."""
