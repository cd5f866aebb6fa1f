"""What any program needs and the standard library lacks: processes, servers, HTTP, Ray, venvs and files."""
