"""From a request to prepared runs: resolves the plugins and the settings, and loads and validates the data."""
