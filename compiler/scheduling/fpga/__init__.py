"""Models of time, resources and clock for FPGA designs, and the search for a network's engine."""
