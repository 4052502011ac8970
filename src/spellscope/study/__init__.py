"""What the Snakefile and its scripts need: keys, tiles, resources, and looking after a folder."""
