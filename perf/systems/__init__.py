"""One module per benchmarked system. Each runs a Workload and returns a Measurement."""
