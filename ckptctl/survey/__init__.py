"""Scan runs for a command: the resume point alone, or everything with its analysis."""
