"""One module per benchmark group; each defines `run_benchmarks`, which yields table rows."""
