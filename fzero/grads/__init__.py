"""The first half of a step: from a batch to gradients that are summed over microbatches and ranks."""
