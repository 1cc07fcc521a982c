"""Data for the interactive views, with the types that site_src/types.d.ts declares."""
