"""Storing colour pictures as video: `episode` turns one episode's streams, and `stored` those already in the table."""
