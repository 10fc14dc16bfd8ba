"""The dataset_report asset."""
