"""Layouts that the user describes in TOML."""
