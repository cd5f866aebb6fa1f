"""Other projects' environments, configs and formats, converted at the edge."""
