"""A path to its runs, and a run to what its files say."""
