"""What `ramet eval` and `ramet rescore` add to validation."""
