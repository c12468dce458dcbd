"""Times the phases of a step, and samples the script's lines within them."""
