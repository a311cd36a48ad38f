"""Our layers inside other programs. Only the public API is used here."""
