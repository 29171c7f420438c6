"""How files travel: archives, safe paths, S3 and transfers."""
