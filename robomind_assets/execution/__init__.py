"""What every stage is handed, and the local and Ray engines that run its tasks. No stage belongs here."""
