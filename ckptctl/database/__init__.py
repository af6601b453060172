"""The SQLite index on the user's machine: the only user of SQLite."""
