"""The lerobot_export asset."""
