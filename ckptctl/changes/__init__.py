"""Carry out a prune, a repair or an undo. The caller holds the lock and plans under it."""
