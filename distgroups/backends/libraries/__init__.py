"""The internals of other libraries, a file for each."""
