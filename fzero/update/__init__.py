"""The second half of a step: from summed gradients to new weights."""
