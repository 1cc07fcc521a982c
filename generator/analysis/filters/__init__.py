"""Per-filter analyses: top patches, statistics, circuits, concepts, activation maximisation."""
