"""The ranks' states as one, with experts and stages under their global names."""
