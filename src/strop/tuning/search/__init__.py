"""Deciding what to try next. Nothing here builds, times or stores anything."""
