"""The steps of `raw_files`: opening sources, telling which episode each holds, and refusing a wrong build."""
