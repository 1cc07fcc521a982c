"""Task types: output decoding, attribution targets, metrics and display text."""
