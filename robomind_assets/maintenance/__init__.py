"""Looking after a warehouse: status, verify and gc."""
