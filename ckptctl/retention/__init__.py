"""Pure: a run, a policy and the time in, a plan out."""
