"""Pure: what is known of a run in, a plan out. Start at `gate`."""
