"""Orbax: a directory for each step, a directory in it for each item, and arrays in Zarr."""
