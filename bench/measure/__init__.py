"""How the commands measure time, the limits of the machine, numerical error and quality."""
