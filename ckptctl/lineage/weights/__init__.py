"""Descent as the weights themselves show it. docs/evidence.md has the method."""
