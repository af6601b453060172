"""The file formats that trainers share: bytes in, facts out. No trainer is named here."""
