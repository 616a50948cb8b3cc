"""One backbone, and one attention per mechanism."""
