"""The dashboard that `bidwire web` serves: a JSON API under /api, and the pages in static/ that use it."""
