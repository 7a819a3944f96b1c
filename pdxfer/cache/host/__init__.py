"""The host pool: whole pages in host memory, and how much of it a rank may take."""
