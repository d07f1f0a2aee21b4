"""All that is promised on disk."""
