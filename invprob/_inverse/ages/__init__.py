"""The age of a spectrum: a fast march backward, and a slow search that only runs forward."""
