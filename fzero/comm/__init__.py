"""Process groups, collectives, and the agreement that keeps ranks from hanging each other."""
