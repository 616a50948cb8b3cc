"""The storage that caches share, and one cache per mechanism."""
