"""`chip` as hardware: its Verilog, and runs of compiled programs on it in Verilator."""
