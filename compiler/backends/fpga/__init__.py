"""Intel FPGA OpenCL, its portable twin, and the host program."""
