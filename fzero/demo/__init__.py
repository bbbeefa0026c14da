"""A small GPT and its training run, for `fzero demo`, the examples and the benchmarks."""
