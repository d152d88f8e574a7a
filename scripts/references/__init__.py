"""Each reference page that is generated has a module here, whose `page` returns its text."""
