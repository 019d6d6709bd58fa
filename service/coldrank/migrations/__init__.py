"""Reading what earlier releases stored. All knowledge of an earlier format is here, and nowhere else."""
