"""verl: `global_step_N/` with a directory per role, and a pointer file beside them."""
