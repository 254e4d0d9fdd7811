"""The families of GPU kernel. Each lists its configurations for an operator, and builds one."""
