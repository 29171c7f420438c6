"""The JSON API. Each module has the routes of one subject."""
