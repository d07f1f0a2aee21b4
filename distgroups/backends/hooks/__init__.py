"""What `watch` listens to in a script."""
