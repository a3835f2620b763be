"""The gate, benchmarks and tuning: launches of real servers, their statistics and their reports."""
