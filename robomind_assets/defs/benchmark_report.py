"""The benchmark_report asset."""
