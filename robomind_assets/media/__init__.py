"""The one path that inspects, decodes and encodes pictures and video."""
