"""Jinja templates of the site's pages."""
