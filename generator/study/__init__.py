"""Study orchestration: resolves the inputs, runs the analyses and caches each stage."""
