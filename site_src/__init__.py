"""The site's styles and scripts."""
