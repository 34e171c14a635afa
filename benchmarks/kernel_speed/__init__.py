"""Each kernel beside the library call that it replaces."""
