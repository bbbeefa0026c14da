"""What a run keeps between steps, where its ranks are, and how its first values arrive."""
