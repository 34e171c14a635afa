"""Channel names, panels, sample sheets and value scales."""
