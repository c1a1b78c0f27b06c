"""Label maps: their names, files and geometry, with no network involved."""
