"""Ray jobs and placement groups. The Ray client runs in a process of its own."""
